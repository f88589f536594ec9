// One matrix, and each row's adapter. It follows gemv.cuh. See `LowRank` for `values` and `table`.
// `shrunk` [rows, PARTS, ranks] has the rows' products with A, so only those with B are left.

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
gemv_low_rank(const Tables w, const uint4 *grid, const u32 *x, unsigned short *out, int rows, const float *shrunk, int ranks, const int *adapters, const unsigned short *values, const long long *table, int table_stride) {
    struct Update { const unsigned short *lora_b; int rank; };
    auto update_of = [&](int row) -> Update {
        const int slot = __ldg(adapters + row);
        if (!slot) return {values, 0};
        const long long *entry = table + (slot - 1) * table_stride;
        return {values + __ldg(entry) + PARTS * INPUTS, (int)__ldg(entry + 1)};
    };

    // B is needed only at the end, where nothing would hide the wait for memory.
    for (int i = threadIdx.x; i < rows * RANK_BLOCK * TILES; i += THREADS) {
        const Update update = update_of(i / (RANK_BLOCK * TILES));
        for (int rank = i / TILES % RANK_BLOCK; rank < update.rank; rank += RANK_BLOCK)
            prefetch(update.lora_b + rank * WIDTH + blockIdx.x * COLUMNS + i % TILES * 16);
    }

    multiply_block(
        w, grid, rows, [&](int row) { return x + row * (INPUTS / 2); },
        [&](int row, int column, float sum, float) {
            const Update update = update_of(row);
            const int part = column < FIRST ? 0 : 1 + (column - FIRST) / LATER;
            for (int first = 0; first < update.rank; first += RANK_BLOCK) {
                const float *left = shrunk + (row * PARTS + part) * ranks + first;
                const unsigned short *right = update.lora_b + first * WIDTH + column;
                u32 lefts[RANK_BLOCK], rights[RANK_BLOCK];
#pragma unroll
                for (int i = 0; i < RANK_BLOCK; i++) {
                    if (i % 4 == 0) load_fresh(lefts + i, (const u32 *)left + i);
                    rights[i] = first + i < update.rank ? __ldg(right + i * WIDTH) : 0;
                }
#pragma unroll
                for (int i = 0; i < RANK_BLOCK; i++)
                    sum += __uint_as_float(lefts[i]) * to_float<BFLOAT16 ? BRAIN_FLOAT : FLOAT16>(rights[i]);
            }
            out[row * OUTPUTS + column] = pair_of(sum);
        });
}
