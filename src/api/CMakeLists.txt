target_sources(mixmla PRIVATE backends.cpp cache.cpp cache_ops.cpp decode.cpp index_checks.cpp
                              merge.cpp tensor_arg.cpp types.cpp)
set_source_files_properties(backends.cpp TARGET_DIRECTORY mixmla PROPERTIES COMPILE_DEFINITIONS
                            MIXMLA_WITH_HIP=$<BOOL:${MIXMLA_HIP}>)
