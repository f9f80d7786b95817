file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cu)
target_sources(mixmla PRIVATE ${sources})
# Vendor-neutral headers include "arch/...", which resolves to this directory.
target_include_directories(mixmla PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${CMAKE_CURRENT_SOURCE_DIR}>")
