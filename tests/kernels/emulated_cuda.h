// Stands in for ptx.cuh and for CUDA's built-ins, so that g++ can run the CUDA matmuls without a GPU.
// A cluster's threads are coroutines, which take turns at every barrier and warp-wide instruction.

#include <cmath>
#include <cstring>
#include <functional>
#include <memory>
#include <ucontext.h>

typedef unsigned int u32;
struct uint2 { u32 x, y; };
struct int2 { int x, y; };
struct uint4 { u32 x, y, z, w; };

#define __device__
#define __global__
#define __launch_bounds__(...)
#define __shared__ static
#define __align__(n) __attribute__((aligned(n)))
#define __expf expf

constexpr int MOST_THREADS = 2048;
static uint2 threadIdx, blockIdx, gridDim;
static ucontext_t scheduler, contexts[MOST_THREADS];
static int self, threads, running, block_arrivals[MOST_THREADS / 32], warp_arrivals[MOST_THREADS / 32];
static bool done[MOST_THREADS];

static void yield() { swapcontext(&contexts[self], &scheduler); }
static void meet(int &arrivals, int parties) {
    for (const int goal = (arrivals++ / parties + 1) * parties; arrivals < goal;) yield();
}
static void __syncthreads() { meet(block_arrivals[self / threads], threads); }

// Every lane's value. Two buffers take turns, so that one barrier is enough.
template <typename T> static const T *gather(const T &own) {
    static T values[2][MOST_THREADS];
    static int turns[MOST_THREADS];
    T *now = values[turns[self]++ % 2];
    now[self] = own;
    meet(warp_arrivals[self / 32], 32);
    return now + self / 32 * 32;
}
template <typename T> static T __shfl_sync(u32, T own, int lane) { return gather(own)[lane]; }
template <typename T> static T __shfl_xor_sync(u32, T own, int mask) { return gather(own)[threadIdx.x % 32 ^ mask]; }
template <typename T> static T __ldg(const T *at) { return *at; }
template <typename T> static T __ldcg(const T *at) { return *at; }
template <typename T> static T min(T a, T b) { return a < b ? a : b; }

static float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
static u32 __byte_perm(u32 a, u32 b, u32 choice) {
    u32 result = 0;
    for (int i = 0; i < 4; i++) result |= (((unsigned long long)b << 32 | a) >> 8 * (choice >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

static void await_predecessor() {}
static void launch_successor() {}
template <int WORDS> static void load_once(u32 (&to)[WORDS], const u32 *from) { memcpy(to, from, 4 * WORDS); }
static void load_fresh(u32 *to, const u32 *from) { memcpy(to, from, 16); }
static void prefetch(const void *) {}
static u32 and_or(u32 a, u32 mask, u32 b) { return a & mask | b; }

static float half_to_float(u32 bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    return (bits & 0x8000 ? -1 : 1) * (exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24));
}
static double value(u32 pair, int half) {
    return BFLOAT16 ? __uint_as_float(pair >> 16 * half << 16) : half_to_float(pair >> 16 * half);
}
static u32 rounded(double x) {
    const int digits = BFLOAT16 ? 7 : 10, least = BFLOAT16 ? -126 : -14;
    const int exponent = x == 0 || ilogb(x) < least ? least : ilogb(x);
    return std::signbit(x) << 15 | ((exponent - least) << digits) + (u32)nearbyint(ldexp(fabs(x), digits - exponent));
}
static u32 pair_of(float x) { return rounded(x) * 0x10001; }
static u32 fma_pair(u32 a, u32 b, u32 c) {
    return rounded(value(a, 0) * value(b, 0) + value(c, 0)) | rounded(value(a, 1) * value(b, 1) + value(c, 1)) << 16;
}

// The fragments of mma.m16n8k16, as the PTX manual lays them out.
static void mma(float (&sums)[4], const u32 (&a)[4], const u32 *b) {
    struct Operands { double a[8], b[4]; } own;
    for (int i = 0; i < 8; i++) own.a[i] = value(a[i / 2], i % 2), own.b[i % 4] = value(b[i % 4 / 2], i % 2);
    const Operands *lanes = gather(own);
    for (int i = 0; i < 4; i++) {
        const int quad = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2 + i % 2;
        double sum = sums[i];
        for (int k = 0; k < 16; k++)
            sum += lanes[4 * quad + k % 8 / 2].a[k / 8 * 4 + i / 2 * 2 + k % 2] * lanes[4 * column + k % 8 / 2].b[k / 8 * 2 + k % 2];
        sums[i] = sum;
    }
}

static void launch(u32 across, u32 down, int cluster, int block_threads, std::function<void()> kernel) {
    static std::function<void()> body;
    body = kernel, threads = block_threads, gridDim = {across, down};
    const int count = cluster * threads;
    const std::unique_ptr<char[]> stacks(new char[count << 16]);
    for (u32 first = 0; first < across * down; first += cluster) {
        for (int i = 0; i < count; i++) {
            getcontext(&contexts[i]);
            contexts[i].uc_stack = {&stacks[i << 16], 0, 1 << 16}, contexts[i].uc_link = &scheduler, done[i] = false;
            makecontext(&contexts[i], [] { body(), done[self] = true, running--; }, 0);
        }
        for (running = count; running;)
            for (self = 0; self < count; self++) {
                threadIdx.x = self % threads, blockIdx = {first % across + self / threads, first / across};
                if (!done[self]) swapcontext(&scheduler, &contexts[self]);
            }
    }
}
