include(sources.cmake)

add_library(mixmla_hip OBJECT ${hip_sources})
set_source_files_properties(${hip_sources} PROPERTIES LANGUAGE HIP)
# These have no kernels.
set_source_files_properties(decode.cu launch.cu ../gpu/host/workspace.cu
                            PROPERTIES COMPILE_OPTIONS --offload-host-only)
target_link_libraries(mixmla_hip PRIVATE mixmla_internal)
# Vendor-neutral headers include "arch/..." and "launch.cuh", which resolve to this directory.
target_include_directories(mixmla_hip PRIVATE .)
list(JOIN CMAKE_HIP_ARCHITECTURES "," architectures)
target_compile_definitions(mixmla_hip PRIVATE MIXMLA_WITH_HIP=1
                                              MIXMLA_HIP_ARCHITECTURES="${architectures}")
target_compile_options(mixmla_hip PRIVATE ${hip_options} $<$<BOOL:${MIXMLA_STRICT}>:-Werror>)
# That pass keeps the epilogue's constants in registers throughout the mainloop, which then spills.
target_compile_options(mixmla_hip PRIVATE "SHELL:-Xarch_device -mllvm=-disable-machine-licm")

target_sources(mixmla PRIVATE $<TARGET_OBJECTS:mixmla_hip>)
target_link_libraries(mixmla PRIVATE ${MIXMLA_HIP_RUNTIME})
