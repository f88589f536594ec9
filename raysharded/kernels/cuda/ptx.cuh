// The instructions that CUDA C has no names for. A pair is two values of the activations' dtype.

typedef unsigned int u32;

#if BFLOAT16
#define KIND "bf16"
#else
#define KIND "f16"
#endif

__device__ inline void await_predecessor() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void launch_successor() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Past the L1 cache, which is left to the inputs and the scales.
template <int WORDS> __device__ inline void load_once(u32 (&to)[WORDS], const u32 *from) {
    if constexpr (WORDS == 4)
        asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(from));
    else if constexpr (WORDS == 2)
        asm volatile("ld.global.nc.L1::no_allocate.v2.u32 {%0, %1}, [%2];"
                     : "=r"(to[0]), "=r"(to[1]) : "l"(from));
    else
        asm volatile("ld.global.nc.L1::no_allocate.u32 %0, [%1];" : "=r"(to[0]) : "l"(from));
}

// Four words. Volatile, so that it stays behind the wait for the kernel that wrote them.
__device__ inline void load_fresh(u32 *to, const u32 *from) {
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(from));
}

// Into the L2 cache, without waiting for it.
__device__ inline void prefetch(const void *from) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

// (a & mask) | b, which the compiler would make two instructions if both are constants.
__device__ inline u32 and_or(u32 a, u32 mask, u32 b) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(mask), "r"(b));
    return a;
}

__device__ inline u32 pair_of(float value) {
    u32 pair;
    asm("cvt.rn." KIND "x2.f32 %0, %1, %1;" : "=r"(pair) : "f"(value));
    return pair;
}

__device__ inline float half_to_float(u32 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
    return value;
}

__device__ inline u32 fma_pair(u32 a, u32 b, u32 c) {
    asm("fma.rn." KIND "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

__device__ inline void mma(float (&sums)[4], const u32 (&a)[4], const u32 *b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." KIND "." KIND ".f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
