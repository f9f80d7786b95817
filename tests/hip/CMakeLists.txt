# The HIP back end's sources, compiled for the CPU simulator. tests/hip/run uses these targets.
include(${PROJECT_SOURCE_DIR}/cmake/googletest.cmake)
include(${PROJECT_SOURCE_DIR}/src/hip/sources.cmake)
set_source_files_properties(${hip_sources} PROPERTIES LANGUAGE CXX)
# GCC folds -fmaf(a, b, -c) into one instruction, which gives a zero the wrong sign.
set_source_files_properties(${PROJECT_SOURCE_DIR}/src/gpu/host/cache_ops.cu
                            PROPERTIES COMPILE_OPTIONS -fno-builtin-fmaf)

add_library(simulator STATIC simulator/instructions.cpp simulator/scheduler.cpp)
target_include_directories(simulator PUBLIC simulator)
target_compile_options(simulator PUBLIC -march=x86-64-v3 PRIVATE -O3 -fopenmp-simd)
target_compile_definitions(simulator PRIVATE MIXMLA_HIP_ARCHITECTURES="")

# Compiles `target` as device code of `architecture`. The simulator's headers hide those in src/.
function(configure_simulated_target target architecture)
  target_include_directories(${target} PRIVATE simulator ${PROJECT_SOURCE_DIR}/include
                                               ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/src/hip)
  target_compile_definitions(${target} PRIVATE __${architecture}__ MIXMLA_WITH_HIP=1
                                               MIXMLA_HIP_ARCHITECTURES="${architecture}")
  target_compile_options(${target} PRIVATE ${hip_options} -O1 -Wno-unknown-pragmas)
  target_link_libraries(${target} PRIVATE simulator)
endfunction()

foreach(architecture gfx942 gfx950)
  set(backend simulated_${architecture})
  add_library(${backend} OBJECT ${hip_sources} simulator/backends.cpp)
  configure_simulated_target(${backend} ${architecture})

  # A copy of the Python package, whose compiled library has the simulated back end.
  set(package ${CMAKE_CURRENT_BINARY_DIR}/${architecture}/mixmla)
  mixmla_add_python_module(${backend}_python)
  target_link_libraries(${backend}_python PRIVATE ${backend} simulator)
  set_target_properties(${backend}_python PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
endforeach()

add_library(mfma_probe MODULE mfma_probe.cpp)
configure_simulated_target(mfma_probe gfx950)

# gfx942 has the most barriers, and the software conversions.
add_library(simulator_tests OBJECT conversions_test.cpp decode_test.cpp)
configure_simulated_target(simulator_tests gfx942)
target_link_libraries(simulator_tests PRIVATE GTest::gtest)

foreach(sanitizers address,undefined thread)
  string(REGEX MATCH "^[a-z]+" name ${sanitizers})
  set(target simulator_tests_${name})
  add_executable(${target} sanitized_kernel.cpp
                 "$<FILTER:$<TARGET_OBJECTS:simulated_gfx942>,EXCLUDE,/hip/decode.cu|decode_mfma_>")
  configure_simulated_target(${target} gfx942)
  target_compile_options(${target} PRIVATE -g1 -fsanitize=${sanitizers} -fno-sanitize-recover=all)
  target_link_options(${target} PRIVATE -fsanitize=${sanitizers})
  target_link_libraries(${target} PRIVATE simulator_tests mixmla GTest::gtest_main)
endforeach()
# A wave's lanes interleave their calls, which ThreadSanitizer's shadow stack cannot follow.
target_compile_options(simulator_tests_thread PRIVATE --param=tsan-instrument-func-entry-exit=0)
