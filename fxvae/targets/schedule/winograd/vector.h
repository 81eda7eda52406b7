// The widest vector of floats that the processor has, as the compiler's own generic type.

#include <cstdint>
#include <cstring>

#if defined(__FMA__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// Inductor defines the capabilities. Tests set FXVAE_LANES, as any width runs on any processor.
#if defined(FXVAE_LANES)
constexpr int LANES = FXVAE_LANES;
#elif defined(CPU_CAPABILITY_AVX512)
constexpr int LANES = 16;
#elif defined(CPU_CAPABILITY_AVX2)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

#define INLINE static inline __attribute__((always_inline))

typedef float Vector __attribute__((vector_size(LANES * sizeof(float))));

INLINE Vector splat(float x) { return x - Vector{}; }

// Only the first `count` lanes touch memory. The others read as zero.
INLINE Vector load(const float* from, int64_t count = LANES) {
  Vector x{};
  std::memcpy(&x, from, count * sizeof(float));
  return x;
}

INLINE void store(float* to, Vector x, int64_t count = LANES) {
  std::memcpy(to, &x, count * sizeof(float));
}

// Inductor forbids the compiler to fuse these by itself.
template <typename V>
INLINE V multiply_add(V a, V b, V c) {
#if defined(__AVX512F__)
  if constexpr (sizeof(V) == 64) return _mm512_fmadd_ps(a, b, c);
#endif
#if defined(__FMA__)
  if constexpr (sizeof(V) == 32) return _mm256_fmadd_ps(a, b, c);
#endif
#if defined(__aarch64__)
  if constexpr (sizeof(V) == 16) return vfmaq_f32(c, a, b);
#endif
  return a * b + c;
}

// Calls `body(at, count)` for each vector of `width` floats. Only the last may be partial.
template <typename Body>
INLINE void for_vectors(int64_t width, Body body) {
  int64_t at = 0;
  for (; at + LANES <= width; at += LANES) body(at, LANES);
  if (at < width) body(at, width - at);
}
