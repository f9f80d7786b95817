file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cu)
target_sources(mixmla PRIVATE ${sources} ../cuda/launch.cu ../gpu/host/workspace.cu)
target_include_directories(mixmla PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${PROJECT_SOURCE_DIR}/src/cuda>")
