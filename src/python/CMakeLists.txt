find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m tvm_ffi.config --cmakedir
  OUTPUT_VARIABLE tvm_ffi_ROOT
  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(tvm_ffi CONFIG REQUIRED GLOBAL)

# It links neither Python nor PyTorch, so one binary serves every version of both.
add_library(mixmla_binding OBJECT arguments.cpp module.cpp torch_allocator.cpp)
target_compile_definitions(mixmla_binding PRIVATE MIXMLA_VERSION="${PROJECT_VERSION}")
target_link_libraries(mixmla_binding PRIVATE mixmla_internal PUBLIC tvm_ffi::shared)

function(mixmla_add_python_module target)
  add_library(${target} MODULE)
  target_link_libraries(${target} PRIVATE mixmla_binding mixmla mixmla_internal)
  set_target_properties(${target} PROPERTIES PREFIX "" OUTPUT_NAME _native)
  # It holds its own C++ runtime, because the one that Python has loaded may be older than GCC's.
  # That and the static CUDA runtime must stay private, or they would mix with PyTorch's.
  target_link_options(${target} PRIVATE -static-libstdc++ -static-libgcc LINKER:--no-undefined
                      LINKER:--version-script=${CMAKE_CURRENT_FUNCTION_LIST_DIR}/exports.map)
  # The GPU driver calls into it when a graph is destroyed, so it must never be unloaded.
  target_link_options(${target} PRIVATE LINKER:-z,nodelete)
endfunction()

mixmla_add_python_module(mixmla_python)
install(TARGETS mixmla_python LIBRARY DESTINATION mixmla COMPONENT python)
