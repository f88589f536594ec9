// One matrix. It follows gemv.cuh.

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
gemv(const uint2 *x, const uint2 *codes, const SCALE *scales, const unsigned char *zeros,
     unsigned short *out, int rows, int outputs, int steps) {
    const uint2 *own[OCTETS];
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) own[octet] = x + (8 * octet + threadIdx.x % 32 / 4) * steps * 16;
    multiply_block({codes, scales, zeros, outputs, steps}, own, rows,
                   [&](int row, int column, float sum, float) { out[row * outputs + column] = rounded(sum); });
}
