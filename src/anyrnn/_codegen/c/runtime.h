/* Vectors have LANES floats. Define ANYRNN_PLAIN_C for plain C, which other compilers and processors get anyway. */
#if defined(ANYRNN_PLAIN_C) || !(defined(__clang__) || (defined(__GNUC__) && __GNUC__ >= 9))
#define LANES 1
#elif defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#elif defined(__SSE2__) || defined(__ARM_NEON) || defined(__wasm_simd128__)
#define LANES 4
#else
#define LANES 1
#endif

#if defined(__clang__)
#pragma STDC FP_CONTRACT ON
#elif defined(__GNUC__)
#pragma GCC optimize("fp-contract=fast")
#endif

#ifdef __GNUC__
#pragma GCC diagnostic ignored "-Wtautological-compare" /* a cell may compare a value with itself */
#endif

#if LANES > 1
typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int mask __attribute__((vector_size(4 * LANES)));
typedef unsigned bits __attribute__((vector_size(4 * LANES)));
#define INLINE static inline __attribute__((always_inline, unused))
#define ALIGNED __attribute__((aligned(4 * LANES)))
#define UNROLLED _Pragma("GCC unroll 16")
#define LANE(v, i) (v)[i]
#else
typedef float vec;
typedef int mask;
typedef uint32_t bits;
#ifdef __GNUC__
#define INLINE static inline __attribute__((unused))
#else
#define INLINE static inline
#endif
#define ALIGNED
#define UNROLLED
#define LANE(v, i) (v)
#endif

/* How many lanes are in use at element i of so many. */
#define LANES_AT(i, size) ((size) % LANES == 0 || (i) + LANES <= (size) ? LANES : (size) % LANES)

INLINE float *aligned(float *p)
{
    return p + (0 - (uintptr_t)p / sizeof(float)) % LANES;
}

INLINE vec splat(float x)
{
    const vec zeros = {0};
    return x - zeros;
}

INLINE float first(vec x)
{
    return LANE(x, 0);
}

INLINE mask first_lanes(int count)
{
    vec numbers = {0};
    UNROLLED for (int i = 0; i < LANES; i++) LANE(numbers, i) = (float)i;
    return numbers < (float)count;
}

INLINE vec gather(const float *p, int stride, int count)
{
    vec x = {0};
    UNROLLED for (int i = 0; i < LANES; i++) if (i < count) LANE(x, i) = p[i * stride];
    return x;
}

INLINE void scatter(float *p, int stride, vec x, int count)
{
    UNROLLED for (int i = 0; i < LANES; i++) if (i < count) p[i * stride] = LANE(x, i);
}

/* Lanes from `count` on touch no memory, and are 0. */
INLINE vec load(const float *p, int count)
{
    vec x = {0};
    if (count == LANES) {
        memcpy(&x, p, sizeof x);
        return x;
    }
#if LANES == 16
    return __builtin_ia32_loadups512_mask(p, x, (unsigned short)((1 << count) - 1));
#elif LANES == 8
    return __builtin_ia32_maskloadps256((const vec *)(const void *)p, first_lanes(count));
#else
    return gather(p, 1, count);
#endif
}

INLINE void store(float *p, vec x, int count)
{
    if (count == LANES) {
        memcpy(p, &x, sizeof x);
        return;
    }
#if LANES == 16
    __builtin_ia32_storeups512_mask(p, x, (unsigned short)((1 << count) - 1));
#else
    scatter(p, 1, x, count);
#endif
}

INLINE bits bits_of(vec x)
{
    bits b;
    memcpy(&b, &x, sizeof b);
    return b;
}

INLINE vec from_bits(bits b)
{
    vec x;
    memcpy(&x, &b, sizeof x);
    return x;
}

/* Of numbers below 2^31. */
INLINE vec to_floats(bits b)
{
#if LANES > 1
    return __builtin_convertvector((mask)b, vec);
#else
    return (float)(int32_t)b;
#endif
}

INLINE vec choose(mask m, vec yes, vec no)
{
#if LANES > 1
    return (vec)(((mask)yes & m) | ((mask)no & ~m));
#else
    return m ? yes : no;
#endif
}

INLINE mask choose_mask(mask m, mask yes, mask no)
{
    return (m & yes) | (~m & no);
}

INLINE vec ones_where(mask m)
{
    return choose(m, splat(1), splat(0));
}

/* NaN stays NaN. */
INLINE vec at_least(vec x, float bound)
{
#if LANES >= 8
    __asm__("vmaxps {%2, %1, %0|%0, %1, %2}" : "=v"(x) : "v"(splat(bound)), "v"(x));
    return x;
#else
    return choose(x < bound, splat(bound), x);
#endif
}

INLINE vec at_most(vec x, float bound)
{
#if LANES >= 8
    __asm__("vminps {%2, %1, %0|%0, %1, %2}" : "=v"(x) : "v"(splat(bound)), "v"(x));
    return x;
#else
    return choose(x > bound, splat(bound), x);
#endif
}

/* NaN wins, as in torch. */
INLINE vec vec_maximum(vec a, vec b)
{
    return choose((b > a) | (b != b), b, a);
}

INLINE vec vec_minimum(vec a, vec b)
{
    return choose((b < a) | (b != b), b, a);
}

INLINE vec vec_abs(vec x)
{
    return from_bits(bits_of(x) & 0x7fffffffu);
}

INLINE vec vec_copysign(vec size, vec sign)
{
    return from_bits(bits_of(vec_abs(size)) | (bits_of(sign) & 0x80000000u));
}

INLINE float sum_of_lanes(vec x)
{
#if LANES > 1
    typedef float four __attribute__((vector_size(16)));
    four sum = {x[0], x[1], x[2], x[3]};
    UNROLLED for (int i = 4; i < LANES; i += 4) {
        const four part = {x[i], x[i + 1], x[i + 2], x[i + 3]};
        sum += part;
    }
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
#else
    return x;
#endif
}

INLINE int any_fails(mask ok, int count)
{
    return sum_of_lanes(ones_where(first_lanes(count) & ~ok)) > 0;
}

INLINE float maximum_of_lanes(vec x)
{
    float best = first(x);
    for (int i = 1; i < LANES; i++) best = LANE(x, i) > best || LANE(x, i) != LANE(x, i) ? LANE(x, i) : best;
    return best;
}

INLINE float minimum_of_lanes(vec x)
{
    return -maximum_of_lanes(-x);
}

INLINE vec each_lane1(float (*function)(float), vec x)
{
    for (int i = 0; i < LANES; i++) LANE(x, i) = function(LANE(x, i));
    return x;
}

INLINE vec each_lane2(float (*function)(float, float), vec x, vec y)
{
    for (int i = 0; i < LANES; i++) LANE(x, i) = function(LANE(x, i), LANE(y, i));
    return x;
}

INLINE vec vec_sqrt(vec x)
{
#if LANES >= 8
    __asm__("vsqrtps {%1, %0|%0, %1}" : "=v"(x) : "v"(x));
    return x;
#else
    return each_lane1(sqrtf, x);
#endif
}

/* Gives e, where exp(x) = 2^n (1 + e), and n + 127 in the lowest bits of `biased`. */
INLINE vec split_exp(vec x, bits *biased)
{
    /* The large term rounds to an integer. */
    const vec rounded = x * 1.442695f + 12583039.0f;
    *biased = bits_of(rounded);
#ifdef __FAST_MATH__
    const vec n = to_floats(*biased - (0x4b40007fu - 256)) - 256.0f;
#else
    const vec n = rounded - 12583039.0f;
#endif
    const vec r = x - n * 0.693359375f + n * 0.00021219444f, square = r * r;
    const vec low = r * 0.166665435f + 0.49999997f, high = r * 0.00836658012f + 0.0416672006f;
    return ((square * 0.00138825073f + high) * square + low) * square + r;
}

INLINE vec vec_exp(vec x)
{
    bits biased;
    const vec e = split_exp(at_most(at_least(x, -104.5f), 89), &biased);
    /* In two factors, because 2^n alone may overflow or be subnormal. */
    const bits both = biased - (0x4b400000u - 127), half = both >> 1;
    const vec scale = from_bits(half << 23);
    return (e * scale + scale) * from_bits((both - half) << 23);
}

INLINE vec expm1_of_moderate(vec x)
{
    bits biased;
    const vec e = split_exp(x, &biased), scale = from_bits(biased << 23);
    return e * scale + (scale - 1.0f);
}

INLINE vec vec_expm1(vec x)
{
    return choose(x > 20.0f, vec_exp(x), expm1_of_moderate(at_most(at_least(x, -20), 20)));
}

/* It reaches 0 and 1 exactly, so a saturated gate holds a state for ever. */
INLINE vec vec_sigmoid(vec x)
{
    bits biased;
    const vec e = split_exp(at_most(at_least(-x, -20), 87.3f), &biased), scale = from_bits(biased << 23);
    return ones_where((x < -87.3f) == 0) / (e * scale + (scale + 1.0f));
}

INLINE vec vec_tanh(vec x)
{
    const vec grown = expm1_of_moderate(at_most(vec_abs(x + x), 20));
    return vec_copysign(grown, x) / (grown + 2.0f);
}

INLINE vec vec_log(vec x)
{
    const mask is_subnormal = x < 1.17549435e-38f;
    /* x = 2^n m, with m between sqrt(1/2) and sqrt(2). */
    const bits shifted = bits_of(choose(is_subnormal, x * 8388608.0f, x)) + (0x3f800000u - 0x3f3504f3u);
    const vec n = to_floats(shifted >> 23) - choose(is_subnormal, splat(150), splat(127));
    const vec m = from_bits((shifted & 0x7fffffu) + 0x3f3504f3u);
    const vec s = (m - 1.0f) / (m + 1.0f), twice = s + s, square = s * s;
    const vec series = (square * 0.149360791f + 0.199887633f) * square + 0.33333388f;
    const vec result = n * 0.693359375f + (twice * square * series + (twice - n * 0.00021219444f));
    const vec edge = choose(x == 0.0f, splat(-INFINITY), choose(x < 0.0f, splat(NAN), x));
    return choose((x > 0.0f) & (x <= 3.40282347e38f), result, edge);
}

INLINE vec vec_log1p(vec x)
{
    const vec rounded = x + 1.0f, lost = (x - (rounded - 1.0f)) / rounded;
    return vec_log(rounded) + choose((rounded > 0.0f) & (rounded <= 3.40282347e38f), lost, splat(0));
}

INLINE vec vec_erf(vec x)
{
    /* erf(x) / x in x^2 up to 1, and log(erfc(x)) from there. */
    static const float inner[7] = {
        7.8891193e-05f, -0.000802084105f, 0.00518953521f, -0.0268544443f, 0.112836003f, -0.37612626f, 1.12837911f};
    static const float outer[8] = {-1.8048866e-05f, 0.000394479866f, -0.00395369204f, 0.0244837385f,
                                   -0.107197985f,   -0.63442117f,    -1.12893796f,    4.50884108e-05f};
    const vec size = at_most(vec_abs(x), 4), square = size * size;
    vec small = splat(inner[0]), large = splat(outer[0]);
    UNROLLED for (int i = 1; i < 7; i++) small = small * square + inner[i];
    UNROLLED for (int i = 1; i < 8; i++) large = large * size + outer[i];
    return vec_copysign(choose(size < 1.0f, size * small, -expm1_of_moderate(large)), x);
}

/* To so many bits, with subnormal numbers below 2^least. */
INLINE float rounded_to(float x, int precision, int least, float most)
{
    int exponent;
    (void)frexpf(x, &exponent);
    exponent = (exponent > least ? exponent : least + 1) - precision;
    x = ldexpf(rintf(ldexpf(x, -exponent)), exponent);
    return x > most ? INFINITY : x < -most ? -INFINITY : x;
}

static float rounded_to_float16(float x)
{
    return rounded_to(x, 11, -14, 65504.0f);
}

static float rounded_to_bfloat16(float x)
{
    return rounded_to(x, 8, -126, 3.3895314e38f);
}

/* The processor would trap on a divisor of 0, and on -1 with the least integer. */
INLINE int64_t quotient(int64_t a, int64_t b)
{
    return b == -1 ? (int64_t)(0 - (uint64_t)a) : b ? a / b : a;
}

INLINE int64_t to_integer(float x)
{
    return x >= 9.223372e18f ? INT64_MAX : x > -9.223372e18f ? (int64_t)x : x < 0 ? INT64_MIN : 0;
}

/* The sums of `rows` rows and `width` columns stay in registers. One row has several, so that they overlap. */
INLINE void product_tile(
    float *y, int y_pitch, const float *x, int x_pitch, const float *w, int w_pitch, int depth, int rows, int width)
{
    const int count = (width + LANES - 1) / LANES, ways = rows > 1 || count > 4 ? 1 : count > 2 ? 2 : 4;
    const int whole = depth / ways * ways;
    vec sums[16];
    UNROLLED for (int i = 0; i < 16; i++) sums[i] = splat(0);
    for (int k = 0; k < whole; k += ways) {
        UNROLLED for (int i = 0; i < 16; i++) {
            const int row = i / count / ways, way = i / count % ways, column = i % count * LANES;
            if (row < rows)
                sums[i] += x[row * x_pitch + k + way] * load(w + (k + way) * w_pitch + column, LANES_AT(column, width));
        }
    }
    for (int k = whole; k < depth; k++) {
        UNROLLED for (int i = 0; i < 16; i++) {
            if (i < count) sums[i] += x[k] * load(w + k * w_pitch + i * LANES, LANES_AT(i * LANES, width));
        }
    }
    UNROLLED for (int i = 15; i >= 0; i--) {
        const int row = i / count / ways, way = i / count % ways, column = i % count * LANES;
        if (row < rows && way) sums[i - count] += sums[i];
        if (row < rows && !way) store(y + row * y_pitch + column, sums[i], LANES_AT(column, width));
    }
}

INLINE void product_band(float *y, int y_pitch, const float *x, int x_pitch, const float *w, int depth, int rows, int width)
{
    const int most = LANES * (rows == 1 ? 8 : LANES == 16 ? 4 : 2), whole = width / most * most;
    for (int i = 0; i < whole; i += most) product_tile(y + i, y_pitch, x, x_pitch, w + i, width, depth, rows, most);
    if (whole < width) product_tile(y + whole, y_pitch, x, x_pitch, w + whole, width, depth, rows, width - whole);
}

INLINE void product_strip(float *y, int y_pitch, const float *x, int x_pitch, const float *w, int depth, int rows, int width)
{
    const int whole = rows / 4 * 4;
    for (int i = 0; i < whole; i += 4) product_band(y + i * y_pitch, y_pitch, x + i * x_pitch, x_pitch, w, depth, 4, width);
    for (int i = whole; i < rows; i++) product_band(y + i * y_pitch, y_pitch, x + i * x_pitch, x_pitch, w, depth, 1, width);
}

/* y[rows][width] = x[rows][depth] w[depth][width], where w lies in strips of 64 columns, and then one of the rest. */
INLINE void product(float *y, const float *x, int x_pitch, const float *w, int rows, int depth, int width)
{
    const int whole = width / 64 * 64;
    for (int i = 0; i < whole; i += 64) product_strip(y + i, width, x, x_pitch, w + i * depth, depth, rows, 64);
    if (whole < width) product_strip(y + whole, width, x, x_pitch, w + whole * depth, depth, rows, width - whole);
}
