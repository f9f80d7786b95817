# Runs the CPU back end's tests again on each x86 instruction set, and on a CPU that has no AVX.
if(NOT TARGET mixmla_cpu_avx2)
  return()
endif()

set(cpu_tests $<TARGET_FILE:mixmla_tests> --gtest_filter=Cpu.*:CpuFormat.*)
foreach(isa baseline avx2 avx512 amx)
  add_test(NAME cpu_${isa} COMMAND ${cpu_tests})
  set_tests_properties(cpu_${isa} PROPERTIES ENVIRONMENT MIXMLA_CPU_ISA=${isa}
                                             SKIP_REGULAR_EXPRESSION "\\[  SKIPPED \\]")
endforeach()

find_program(MIXMLA_QEMU qemu-x86_64)
add_test(NAME cpu_without_avx COMMAND ${MIXMLA_QEMU} -cpu qemu64 ${cpu_tests})
# AddressSanitizer's shadow memory does not fit in the emulator.
if(NOT MIXMLA_QEMU OR MIXMLA_SANITIZE)
  set_tests_properties(cpu_without_avx PROPERTIES DISABLED ON)
endif()
