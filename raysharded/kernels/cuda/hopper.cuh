// The instructions of compute capability 9.0 that gemm.cu needs. It follows ptx.cuh.

struct __align__(64) TensorMap {
    unsigned long long opaque[16];
};
typedef unsigned long long Barrier;

__device__ inline char *shared_memory() {
    extern __shared__ __align__(1024) char bytes[];
    return bytes;
}

__device__ inline u32 shared_address(const void *pointer) { return __cvta_generic_to_shared(pointer); }

// True in one lane. The compiler knows that, and so needs no loop around a copy.
__device__ inline bool is_elected() {
    u32 elected;
    asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
    return elected;
}

template <int REGISTERS> __device__ inline void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }
template <int REGISTERS> __device__ inline void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }

// A barrier's phase ends when all have arrived, and the bytes that they announced have been copied.
__device__ inline void initialize(Barrier *barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;"
                 ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

__device__ inline void arrive(Barrier *barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

__device__ inline void arrive_expecting(Barrier *barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes) : "memory");
}

// Until the phase of this parity has ended. On a new barrier, that of parity 1 has.
__device__ inline void await_phase(Barrier *barrier, u32 parity) {
    asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}"
                 ::"r"(shared_address(barrier)), "r"(parity) : "memory");
}

// To shared memory. Addresses and size are multiples of 16.
__device__ inline void copy_bytes(char *to, const char *from, int bytes, Barrier *barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(barrier)) : "memory");
}

__device__ inline void prefetch(const TensorMap &map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

__device__ inline void copy_tile(char *to, const TensorMap &from, int row, int column, Barrier *barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(shared_address(to)), "l"(&from), "r"(column), "r"(row), "r"(shared_address(barrier)) : "memory");
}

// For the threads of the cluster's blocks that have not returned.
__device__ inline void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// To the same place in the shared memory of one of the cluster's blocks.
__device__ inline void store_in_block(int block, float4 *to, const float *four) {
    asm volatile("{.reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; st.shared::cluster.v4.f32 [a], {%2, %3, %4, %5};}"
                 ::"r"(shared_address(to)), "r"(block), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]) : "memory");
}

// Rounds and transposes an 8 x 8 matrix, of which each quad has a row.
__device__ inline u32 transposed(float first, float second) {
    u32 pair;
    asm volatile("cvt.rn." KIND "x2.f32 %0, %2, %1; movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;"
                 : "=r"(pair) : "f"(first), "f"(second));
    return pair;
}

// The compiler does not know that wgmma goes on using its registers. This keeps it from moving their
// other uses across the instructions around.
__device__ inline void pin(float &value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ inline void pin(u32 &value) { asm volatile("" : "+r"(value)::"memory"); }

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> __device__ inline void await_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// sums[64, ROWS] += a[64, 16] @ tile[ROWS, column : column + 16].T, over a warpgroup. `tile` is from
// `copy_tile`. gemm.py spells out the operands, whose number depends on ROWS.
__device__ inline void wgmma(float (&sums)[ROWS / 2], const u32 (&a)[4], const char *tile, int column) {
    constexpr unsigned long long SWIZZLED = 1ull << 62 | 1024ull / 16 << 32;  // 1,024 bytes for 8 rows.
    const u32 start = shared_address(shared_memory()) % (1 << 18) / 16;  // Without the block's place in its cluster.
    const unsigned long long b = SWIZZLED | (start + u32(tile - shared_memory()) / 16 + column / 8);
    asm volatile("wgmma.mma_async.sync.aligned." WGMMA_SHAPE ".f32." KIND "." KIND " " WGMMA_OPERANDS ", 1, 1, 1, 0;"
                 : WGMMA_SUMS : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}
