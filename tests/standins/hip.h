// The part of HIP C++ that the dialect uses.
#include "units.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __shared__ static
#define __align__(n) __attribute__((aligned(n)))
#define __launch_bounds__(n)
#define threadIdx now_unit
#define blockIdx now_cube
#define gridDim now_count
#define __syncthreads meet_cube
#define __threadfence()
#define __builtin_amdgcn_fence(order, scope)
#define __builtin_amdgcn_wave_barrier() share(false)
#define __builtin_canonicalizef(x) (x)
#define __ballot votes
#define __popc(x) __builtin_popcount(x)
#define __popcll(x) __builtin_popcountll(x)
#define __clz(x) ((x) ? __builtin_clz(x) : 32)
#define __clzll(x) ((x) ? __builtin_clzll(x) : 64)
#define __brev(x) reversed<unsigned>(x)
#define __brevll(x) reversed<unsigned long>(x)

#define MATHS(name, ...) float name##f(__VA_ARGS__(float)); double name(__VA_ARGS__(double));
#define ONE(T) T
#define TWO(T) T, T
#define THREE(T) T, T, T
extern "C" {
MATHS(sqrt, ONE) MATHS(fabs, ONE) MATHS(floor, ONE) MATHS(ceil, ONE) MATHS(trunc, ONE) MATHS(rint, ONE)
MATHS(fmin, TWO) MATHS(fmax, TWO) MATHS(copysign, TWO) MATHS(fma, THREE)
}

template <class T> static T __shfl(T value, int lane) { return of_lane<T>(share(value), lane % plane_width); }

#define ATOMIC(name, result) \
  template <class T> static T atomic##name(T* place, T x) { return replace<T>(place, result); }
ATOMIC(Add, *place + x) ATOMIC(And, *place & x) ATOMIC(Or, *place | x) ATOMIC(Xor, *place ^ x)
ATOMIC(Min, x < *place ? x : *place) ATOMIC(Max, x > *place ? x : *place) ATOMIC(Exch, x)
template <class T> static T atomicCAS(T* place, T expected, T x) {
  return replace(place, *place == expected ? x : *place);
}

// The matrix instructions, stated the way round that AMD's tables are: from an element to its lane.
enum Kind { HALF, BRAIN, SINGLE, DOUBLE, BYTE, NIBBLE };

template <Kind kind> static double element(const Slot& lane, unsigned n, bool is_signed) {
  const unsigned char* bytes = lane.bytes;
  switch (kind) {
    case HALF: return ((const _Float16*)bytes)[n];
    case BRAIN: return same_bits<float>(unsigned(((const unsigned short*)bytes)[n]) << 16);
    case SINGLE: return ((const float*)bytes)[n];
    case DOUBLE: return ((const double*)bytes)[n];
    case BYTE: return is_signed ? (signed char)bytes[n] : bytes[n];
    default: return ((bytes[n / 2] >> n % 2 * 4 & 15) ^ 8 * is_signed) - 8 * is_signed;
  }
}

template <Kind kind, unsigned depth, bool is_rdna3, class Input, class Sums>
static Sums multiply(Input a, Input b, Sums sums, bool a_signed = true, bool b_signed = true) {
  Slot left[64];
  __builtin_memcpy(left, share(a), plane_width * sizeof(Slot));
  const Slot* right = share(b);
  const unsigned groups = plane_width / 16, run = is_rdna3 ? depth : depth / groups, j = own_lane() % 16;
  const bool alternates = is_rdna3 || kind == DOUBLE;
  for (unsigned i = 0; i < 16; i++) {
    const unsigned group = alternates ? i % groups : i / (16 / groups);
    const unsigned place = alternates ? i / groups : i % (16 / groups);
    for (unsigned k = 0; k < depth && group == own_lane() / 16; k++) {
      const unsigned first = 16 * (is_rdna3 ? group : k / run);
      sums[place] += element<kind>(left[first + i], k % run, a_signed) *
                     element<kind>(right[first + j], k % run, b_signed);
    }
  }
  return sums;
}

#define WMMA(name, kind, depth, is_rdna3) \
  template <class I, class S> static S __builtin_amdgcn_wmma_f32_##name(I a, I b, S c) { \
    return multiply<kind, depth, is_rdna3>(a, b, c); }
#define INTEGER_WMMA(name, kind, depth, is_rdna3) \
  template <class I, class S> static S __builtin_amdgcn_wmma_i32_##name(bool s, I a, bool t, I b, S c, bool) { \
    return multiply<kind, depth, is_rdna3>(a, b, c, s, t); }
#define MFMA(name, kind, depth) \
  template <class I, class S> static S __builtin_amdgcn_mfma_##name(I a, I b, S c, int, int, int) { \
    return multiply<kind, depth, false>(a, b, c); }
WMMA(16x16x16_f16_w32, HALF, 16, true) WMMA(16x16x16_f16_w32_gfx12, HALF, 16, false)
WMMA(16x16x16_bf16_w32, BRAIN, 16, true) WMMA(16x16x16_bf16_w32_gfx12, BRAIN, 16, false)
INTEGER_WMMA(16x16x16_iu8_w32, BYTE, 16, true) INTEGER_WMMA(16x16x16_iu8_w32_gfx12, BYTE, 16, false)
INTEGER_WMMA(16x16x16_iu4_w32, NIBBLE, 16, true) INTEGER_WMMA(16x16x32_iu4_w32_gfx12, NIBBLE, 32, false)
MFMA(f32_16x16x16f16, HALF, 16) MFMA(f32_16x16x16bf16_1k, BRAIN, 16) MFMA(f32_16x16x4f32, SINGLE, 4)
MFMA(f64_16x16x4f64, DOUBLE, 4) MFMA(i32_16x16x16i8, BYTE, 16) MFMA(i32_16x16x32_i8, BYTE, 32)

// Reads arguments as the runtime does: each at the next multiple of its size.
struct Reader {
  const char* bytes;
  unsigned offset;
  template <class T> T next() {
    offset += -offset % sizeof(T) + sizeof(T);
    return *(const T*)(bytes + offset - sizeof(T));
  }
};
struct Call { template <class F, class... T> Call(F kernel, T... values) { kernel(values...); } };
template <class... T> static void call(void (*kernel)(T...), const void* packed) {
  Reader reader{(const char*)packed, 0};
  Call{kernel, reader.next<T>()...};
}
