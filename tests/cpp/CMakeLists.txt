include(${PROJECT_SOURCE_DIR}/cmake/googletest.cmake)
include(GoogleTest)

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(mixmla_tests ${sources})
target_link_libraries(mixmla_tests PRIVATE mixmla mixmla_internal OpenMP::OpenMP_CXX GTest::gmock
                                           GTest::gtest_main)
if(MIXMLA_CUDA)
  target_link_libraries(mixmla_tests PRIVATE CUDA::cudart_static)
endif()
gtest_discover_tests(mixmla_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
include(cpu.cmake)
