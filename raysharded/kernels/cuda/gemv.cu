// One matrix. It follows gemv.cuh.

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
gemv(const Tables w, const uint4 *grid, const u32 *x, unsigned short *out, int rows, int out_stride) {
    const int first = blockIdx.y * 8 * OCTETS;
    multiply_block(
        w, grid, min(rows - first, 8 * OCTETS), [&](int row) { return x + (first + row) * (INPUTS / 2); },
        [&](int row, int column, float sum, float) { out[(first + row) * out_stride + column] = pair_of(sum); });
}
