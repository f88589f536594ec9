// Stands in for hopper.cuh. It follows emulated_cuda.h. Copies and products are done at once, and tiles are not swizzled.

#define __grid_constant__

struct float4 { float x, y, z, w; };
struct TensorMap { const unsigned short *address; int rows, columns; };
struct Barrier { unsigned char arrivals, missing, parity; int bytes; };

static char *memory_of(int block) {
    alignas(1024) static char bytes[MOST_SPLITS][SHARED_BYTES];
    return bytes[block];
}
static char *shared_memory() { return memory_of(self / threads); }
static bool is_elected() { return self % 32 == 0; }
template <int> static void shrink_registers() {}
template <int> static void grow_registers() {}

static void initialize(Barrier *barrier, unsigned char arrivals) { *barrier = {arrivals, arrivals}; }
static void update(Barrier *barrier, int arrivals, int bytes) {
    barrier->missing -= arrivals, barrier->bytes += bytes;
    if (!barrier->missing && !barrier->bytes) barrier->missing = barrier->arrivals, barrier->parity ^= 1;
}
static void arrive(Barrier *barrier) { update(barrier, 1, 0); }
static void arrive_expecting(Barrier *barrier, int bytes) { update(barrier, 1, bytes); }
static void await_phase(Barrier *barrier, u32 parity) {
    while (barrier->parity == parity) yield();
}

static void copy_bytes(char *to, const char *from, int bytes, Barrier *barrier) {
    if (((size_t)to | (size_t)from | bytes) % 16) abort();
    memcpy(to, from, bytes), update(barrier, 0, -bytes);
}
static void prefetch(const TensorMap &) {}
static void copy_tile(char *to, const TensorMap &from, int row, int column, Barrier *barrier) {
    if ((size_t)to % 1024) abort();
    memset(to, 0, ROWS * 128);
    for (int i = 0; i < min(ROWS, from.rows - row); i++) memcpy(to + 128 * i, from.address + (row + i) * from.columns + column, 128);
    update(barrier, 0, -ROWS * 128);
}

static void sync_cluster() {
    static int arrivals, round;
    arrivals++;
    for (const int own = round; own == round; yield())
        if (arrivals == running) arrivals = 0, round++;
}
static void store_in_block(int block, float4 *to, const float *four) { memcpy(memory_of(block) + ((char *)to - shared_memory()), four, 16); }

static u32 transposed(float first, float second) {
    const u32 *lanes = gather(rounded(first) | rounded(second) << 16) + self % 4 * 8 + self % 32 / 8;
    const int shift = self / 4 % 2 * 16;
    return lanes[0] >> shift & 0xffff | lanes[4] >> shift << 16;
}

template <typename T> static void pin(T &) {}
static void begin_products() {}
static void commit_products() {}
template <int> static void await_products() { gather(0); }

// The fragments of wgmma.m64nNk16, as the PTX manual lays them out. Each warp has 16 of the 64 rows.
static void wgmma(float (&sums)[ROWS / 2], const u32 (&a)[4], const char *tile, int column) {
    struct Operand { double a[8]; } own;
    for (int i = 0; i < 8; i++) own.a[i] = value(a[i / 2], i % 2);
    const Operand *quad = gather(own) + self % 32 / 4 * 4;
    for (int i = 0; i < ROWS / 2; i++) {
        const auto *b = (const unsigned short *)tile + (i / 4 * 8 + self % 4 * 2 + i % 2) * 64 + column;
        for (int k = 0; k < 16; k++) sums[i] += quad[k % 8 / 2].a[k / 8 * 4 + i / 2 % 2 * 2 + k % 2] * value(b[k], 0);
    }
}
