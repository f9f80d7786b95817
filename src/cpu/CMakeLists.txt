# The CPU back end. simd/kernels.cpp is compiled once per instruction set, each time into a
# namespace of its own, and isa.cpp chooses among them at run time.
target_sources(mixmla PRIVATE cache_ops.cpp decode.cpp isa.cpp merge.cpp)

function(mixmla_add_cpu_kernels isa)
  set(target mixmla_cpu_${isa})
  add_library(${target} OBJECT simd/kernels.cpp)
  target_link_libraries(${target} PRIVATE mixmla_internal)
  target_compile_definitions(${target} PRIVATE MIXMLA_ISA=${isa})
  # Optimized in every build type: an inline library function left out of line here could be the
  # copy that the linker keeps for CPUs without these instructions.
  target_compile_options(${target} PRIVATE -O3 -ffp-contract=fast -fno-math-errno -fno-trapping-math
                                           ${ARGN})
  target_sources(mixmla PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

mixmla_add_cpu_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mtune=skylake-avx512
             -mprefer-vector-width=512)
  mixmla_add_cpu_kernels(avx2 ${avx2} -mtune=skylake)
  mixmla_add_cpu_kernels(avx512 ${avx512})
  mixmla_add_cpu_kernels(amx ${avx512} -mavx512vbmi -mamx-tile -mamx-bf16 -DMIXMLA_AMX_GEMMS)
endif()
