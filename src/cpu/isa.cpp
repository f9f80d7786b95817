#include "cpu/isa.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <cstdlib>
#include <format>
#include <ranges>
#include <stdexcept>
#include <string_view>
#include <vector>

namespace mixmla::cpu {
namespace {

struct Isa {
  std::string_view name;
  const Kernels* kernels;
};

/// Returns whether the CPU has AMX-BF16 and the process may use it. Linux requires a request for
/// permission, because the tile registers enlarge signal frames.
[[maybe_unused]] bool try_enable_amx() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr unsigned kBf16AndTileBits = 1U << 22 | 1U << 24;
  constexpr long kRequestPermission = 0x1023;
  constexpr long kTileData = 18;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 &&
         (edx & kBf16AndTileBits) == kBf16AndTileBits &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

/// Returns the narrowest first. The features are those that CMakeLists.txt enables. F16C is not
/// tested: not every compiler can query it, and it predates AVX2.
std::vector<Isa> get_supported_isas() {
  std::vector<Isa> isas{{"baseline", &baseline::kKernels}};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    isas.push_back({"avx2", &avx2::kKernels});
  }
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    isas.push_back({"avx512", &avx512::kKernels});
    if (__builtin_cpu_supports("avx512vbmi") && try_enable_amx())
      isas.push_back({"amx", &amx::kKernels});
  }
#endif
  return isas;
}

const Kernels& choose_kernels() {
  const std::vector<Isa> isas = get_supported_isas();
  const char* const requested = std::getenv("MIXMLA_CPU_ISA");
  if (requested == nullptr || *requested == '\0') return *isas.back().kernels;

  for (const Isa& isa : isas) {
    if (isa.name == requested) return *isa.kernels;
  }
  throw std::invalid_argument(
      std::format("MIXMLA_CPU_ISA: got {:?}, expected one of: {:n:} (those that this CPU supports)",
                  requested, std::views::transform(isas, &Isa::name)));
}

}  // namespace

const Kernels& get_kernels() {
  static const Kernels& kernels = choose_kernels();
  return kernels;
}

}  // namespace mixmla::cpu
