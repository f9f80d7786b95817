cmake_minimum_required(VERSION 4.4)
project(mixmla_example LANGUAGES CXX)

find_package(mixmla 0.1 REQUIRED)
add_executable(decode decode.cpp)
target_compile_features(decode PRIVATE cxx_std_23)
target_link_libraries(decode PRIVATE mixmla::mixmla)
