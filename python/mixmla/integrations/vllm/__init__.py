"""The vLLM plugin. vLLM loads it in every process, so the backend is imported lazily."""


def register() -> None:
    """Registers the backend as `--attention-backend CUSTOM`. Idempotent."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    register_backend(AttentionBackendEnum.CUSTOM, f"{__name__}.backend.MixMLABackend")
