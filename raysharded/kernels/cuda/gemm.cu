// Quantized matmul for more rows than the GEMV's, on compute capability 9.0. It follows strip.cuh,
// and gemm.py defines the names in capitals that are not defined here.
//
// It computes the transposed product, so that the weights are the operand that wgmma takes from registers.
// A block works through tiles of ROWS rows and BLOCK_OUTPUTS outputs, STEP inputs at a time. Its last
// warpgroup copies steps into a ring of stages in shared memory. Each of the others decodes the weights of
// 64 outputs, half a step at a time, while the tensor cores multiply the half before.
//
// Where there are too few tiles to fill the GPU, a cluster of blocks takes one tile and splits its inputs.

constexpr int CONSUMERS = BLOCK_OUTPUTS / 64 * 128, THREADS = CONSUMERS + 128;
constexpr int OCTETS = ROWS / 8, STEP_STRIPS = STEP / 32, X_TILE_BYTES = ROWS * 128;
constexpr bool MOVES_REGISTERS = ROWS > 192;  // From the copying warps to those whose sums need them.

// The part of a table that a stage holds, from byte START on. An entry has SIZE bytes, and serves SPAN inputs.
template <int START, int SPAN, int SIZE> struct Slice {
    static constexpr int LINES = SIZE ? ceil_div(STEP, SPAN) : 0, OUTPUT_BYTES = LINES * SIZE;
    static constexpr int END = START + BLOCK_OUTPUTS * OUTPUT_BYTES;

    __device__ static void copy(char *stage, const char *table, int outputs, u32 step, int first, int count, Barrier *full) {
        const char *from = table + ((size_t)(step * STEP / SPAN) * outputs + first) * SIZE;
#pragma unroll
        for (int line = 0; line < LINES; line++)
            copy_bytes(stage + START + line * BLOCK_OUTPUTS * SIZE, from + line * outputs * SIZE, count * SIZE, full);
    }

    __device__ static const char *entry(const char *stage, int input, int output) {
        return stage + START + (input / SPAN * BLOCK_OUTPUTS + output) * SIZE;
    }

    template <Number TYPE> __device__ static u32 number(const char *stage, int input, int output) {
        const char *at = entry(stage, input, output);
        if (TYPE == INT8) return *(const signed char *)at;
        return SIZE == 4 ? *(const u32 *)at : SIZE == 2 ? *(const unsigned short *)at : *(const unsigned char *)at;
    }

    // Of a plane of codes: what `decode` takes for word 0, for a thread that needs word `word`.
    __device__ static u32 codes(const char *stage, int input, int output, u32 word) {
        constexpr int WORDS = SIZE ? SIZE / 4 : 1;
        return SIZE ? ((const u32 *)entry(stage, input, output))[word % WORDS] >> word / WORDS * WORDS : 0;
    }
};
typedef Slice<STEP / 64 * X_TILE_BYTES, 32, 4 * LOW_BITS> Codes;
typedef Slice<Codes::END, 32, 4 * HIGH_BITS> HighCodes;
typedef Slice<HighCodes::END, SCALE_SPAN, size_of(SCALES)> Scales;
typedef Slice<Scales::END, GROUP, ZEROS ? size_of(ZEROS) : 0> Zeros;
typedef Slice<Zeros::END, SUPER, SUPERS ? size_of(SUPERS) : 0> SuperScales;
typedef Slice<SuperScales::END, SCALE_SPAN, HAS_MINS * size_of(SCALES)> Mins;
typedef Slice<Mins::END, SUPER, SUPERS ? HAS_MINS * size_of(SUPERS) : 0> SuperMins;

constexpr int LOOKUP_BYTES = 4 * LOOKUP_WORDS, STAGE_BYTES = ceil_div(SuperMins::END, 1024) * 1024;
constexpr int STAGES = (SHARED_BYTES - LOOKUP_BYTES) / (STAGE_BYTES + 2 * sizeof(Barrier));
static_assert(STAGES >= 2, "a stage is released only once the next one is in use");

// For each stage one that says that it is full, then for each one that says that it is empty.
__device__ inline Barrier *barriers() { return (Barrier *)(shared_memory() + LOOKUP_BYTES + STAGES * STAGE_BYTES); }

// A thread's place in the ring.
struct Ring {
    u32 offset = LOOKUP_BYTES, index = 0, parity = 0;

    __device__ char *stage() const { return shared_memory() + offset; }
    __device__ Barrier *full() const { return barriers() + index; }
    __device__ Barrier *empty() const { return full() + STAGES; }
    __device__ void advance() {
        offset += STAGE_BYTES;
        if (++index == STAGES) offset = LOOKUP_BYTES, index = 0, parity ^= 1;
    }
};

// What a block has to do.
struct Work {
    int rows, outputs, first_step, last_step;

    // Neighbouring clusters take the same weights, which then come from memory only once.
    template <typename Visit> __device__ void for_each_tile(Visit visit) const {
        const u32 row_tiles = ceil_div(rows, ROWS), tiles = row_tiles * ceil_div(outputs, BLOCK_OUTPUTS);
        for (u32 tile = blockIdx.y; tile < tiles; tile += gridDim.y) visit(tile % row_tiles * ROWS, tile / row_tiles * BLOCK_OUTPUTS);
    }
};

// One thread of each of four warps calls it. Only the one that copies `x` waits for the kernel before.
__device__ inline void produce(int warp, const Work &work, const Tables &w, const TensorMap &x) {
    if (warp == 0) prefetch(x), await_predecessor();
    Ring ring;
    work.for_each_tile([&](int first_row, int first_output) {
        const int count = min(BLOCK_OUTPUTS, work.outputs - first_output);
#pragma unroll 1
        for (int step = work.first_step; step < work.last_step; step++, ring.advance()) {
            auto copy = [&](auto slice, const char *table) {
                slice.copy(ring.stage(), table, work.outputs, step, first_output, count, ring.full());
            };
            await_phase(ring.empty(), ring.parity ^ 1);
            if (warp == 0) {
                arrive_expecting(ring.full(), STEP / 64 * X_TILE_BYTES);
#pragma unroll
                for (int i = 0; i < STEP / 64; i++) copy_tile(ring.stage() + i * X_TILE_BYTES, x, first_row, step * STEP + 64 * i, ring.full());
            } else if (warp == 1) {
                arrive_expecting(ring.full(), count * Codes::OUTPUT_BYTES);
                copy(Codes(), w.codes);
            } else if (warp == 2) {
                arrive_expecting(ring.full(), count * (Scales::OUTPUT_BYTES + Zeros::OUTPUT_BYTES + SuperScales::OUTPUT_BYTES));
                copy(Scales(), w.scales), copy(Zeros(), w.zeros), copy(SuperScales(), w.super_scales);
            } else {
                arrive_expecting(ring.full(), count * (HighCodes::OUTPUT_BYTES + Mins::OUTPUT_BYTES + SuperMins::OUTPUT_BYTES));
                copy(HighCodes(), w.high_codes), copy(Mins(), w.mins), copy(SuperMins(), w.super_mins);
            }
        }
    });
}

// A thread's quarter of a strip's codes, and the strip's scales.
__device__ inline Strip read_strip(const char *stage, int strip, int output) {
    const int input = 32 * strip;
    Strip s = {};
    s.low[0] = Codes::codes(stage, input, output, threadIdx.x % 4);
    s.high[0] = HighCodes::codes(stage, input, output, threadIdx.x % 4);
#pragma unroll
    for (int i = 0; i < HALVES; i++) {
        s.scales[i % SCALE_LOADS] = Scales::number<SCALES>(stage, input + 16 * i, output);
        if (HAS_MINS) s.mins[i % SCALE_LOADS] = Mins::number<SCALES>(stage, input + 16 * i, output);
        if (ZEROS) s.zeros[i] = Zeros::number<ZEROS>(stage, input + 16 * i, output);
    }
    if (SUPERS) s.super_scale = SuperScales::number<SUPERS>(stage, input, output);
    if (SUPERS && HAS_MINS) s.super_min = SuperMins::number<SUPERS>(stage, input, output);
    return s;
}

// wgmma's operand for half of a strip, from a thread's two outputs.
__device__ inline void decode_operand(u32 (&a)[4], const Strip (&strips)[2], int strip, int half) {
    const u32 *lookup = (const u32 *)shared_memory();
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const Scaling scaling = scaling_of(group_of(strips[i], strip, half % HALVES));
        u32 near = decode(strips[i], strip, 8 * half, lookup), far = decode(strips[i], strip, 8 * half + 4, lookup);
        if (ELEMENT == LOOKED_UP) swap_halves(near, far);
        a[i] = scaled(near, scaling), a[i + 2] = scaled(far, scaling);
    }
}

// Which of the block's outputs a thread's sums belong to. The order within a warp's 16 puts the reads of its
// quads on different banks, and leaves each thread four neighbouring outputs once they are transposed.
__device__ inline int own_output(int which) {
    const int quad = threadIdx.x % 32 / 4;
    return threadIdx.x / 32 * 16 + quad / 2 * 4 + (which ^ quad / 4) * 2 + quad % 2;
}

__device__ inline void multiply_tile(float (&sums)[ROWS / 2], Ring &ring, int steps) {
    const int outputs[2] = {own_output(0), own_output(1)};
    const bool releases = threadIdx.x % 32 == 0;
    Ring previous;
#pragma unroll
    for (float &sum : sums) sum = 0, pin(sum);
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        await_phase(ring.full(), ring.parity);
        Strip strips[STEP_STRIPS][2];
#pragma unroll
        for (int i = 0; i < 2 * STEP_STRIPS; i++) strips[i / 2][i % 2] = read_strip(ring.stage(), i / 2, outputs[i % 2]);
#pragma unroll
        for (int first = 0; first < STEP; first += STEP / 2) {
            u32 operands[STEP / 32][4];
#pragma unroll
            for (int i = 0; i < STEP / 32; i++) {
                const int strip = first / 32 + i / 2;
                // Decoding must not begin while the products of the step before still read these registers.
                if (i % 2 == 0) pin(strips[strip][0].low[0]), pin(strips[strip][1].low[0]);
                decode_operand(operands[i], strips[strip], strip, i % 2);
            }
#pragma unroll
            for (int i = 0; i < STEP / 8; i++) pin(operands[i / 4][i % 4]);
            begin_products();
#pragma unroll
            for (int i = 0; i < STEP / 32; i++) wgmma(sums, operands[i], ring.stage() + first / 64 * X_TILE_BYTES, first % 64 + 16 * i);
            commit_products();
            await_products<1>();
            if (first == 0 && step > 0 && releases) arrive(previous.empty());
        }
        previous = ring;
        ring.advance();
    }
    await_products<0>();
    if (releases) arrive(previous.empty());
#pragma unroll
    for (float &sum : sums) pin(sum);
}

// The blocks of a cluster send each other their sums, so that each has all parts of some octets of rows.
// It adds them in a fixed order, so that results repeat.
template <typename Store> __device__ inline void add_splits(const float (&sums)[ROWS / 2], Store store) {
    static_assert((OCTETS + MOST_SPLITS - 1) * CONSUMERS * sizeof(float4) <= SHARED_BYTES);
    const int splits = gridDim.x, split = blockIdx.x;
    float4 *parts = (float4 *)shared_memory() + threadIdx.x;
    sync_cluster();  // The stages are no longer read.
    int owner = 0, place = split;
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
        store_in_block(owner, parts + place * CONSUMERS, sums + 4 * octet);
        if (++owner == splits) owner = 0, place += splits;
    }
    sync_cluster();
    for (int octet = split; octet < OCTETS; octet += splits) {
        float total[4] = {};
        for (int part = 0; part < splits; part++, parts += CONSUMERS) {
            const float4 four = *parts;
            total[0] += four.x, total[1] += four.y, total[2] += four.z, total[3] += four.w;
        }
        store(octet, total);
    }
}

__device__ inline void consume(const Work &work, unsigned short *out, int out_stride) {
    const int lane = threadIdx.x % 32;
    Ring ring;
    work.for_each_tile([&](int first_row, int first_output) {
        float sums[ROWS / 2];
        multiply_tile(sums, ring, work.last_step - work.first_step);
        const int row = first_row + lane / 4, output = first_output + threadIdx.x / 32 * 16 + lane % 4 * 4;
        unsigned short *own = out + (size_t)row * out_stride + output;
        auto store = [&](int octet, const float *four) {
            const u32 a = transposed(four[0] * DEFERRED_FACTOR, four[1] * DEFERRED_FACTOR);
            const u32 b = transposed(four[2] * DEFERRED_FACTOR, four[3] * DEFERRED_FACTOR);
            if (row + 8 * octet < work.rows && output < work.outputs)
                *(uint2 *)(own + 8 * octet * out_stride) = lane % 4 < 2 ? uint2{a, b} : uint2{b, a};
        };
        if (gridDim.x > 1) return add_splits(sums, store);
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) store(octet, sums + 4 * octet);
    });
}

// The grid is [splits, clusters]. With several splits, there must be a cluster for every tile.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
gemm(const __grid_constant__ TensorMap x, const Tables w, unsigned short *out, int out_stride, int rows, int outputs, int inputs) {
    const u32 steps = inputs / STEP;
    const Work work = {rows, outputs, int(steps * blockIdx.x / gridDim.x), int(steps * (blockIdx.x + 1) / gridDim.x)};
    const int warp = __shfl_sync(0xffffffff, threadIdx.x / 32, 0);  // So that it counts as uniform.
    if (threadIdx.x < 2 * STAGES) initialize(barriers() + threadIdx.x, threadIdx.x < STAGES ? 4 : CONSUMERS / 32);
    fill_lookup((u32 *)shared_memory(), nullptr, THREADS);
    __syncthreads();
    if (warp >= CONSUMERS / 32) {
        if constexpr (MOVES_REGISTERS) shrink_registers<40>();
        if (is_elected()) produce(warp - CONSUMERS / 32, work, w, x);
    } else {
        if constexpr (MOVES_REGISTERS) grow_registers<232>();
        consume(work, out, out_stride);
    }
}
