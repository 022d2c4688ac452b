// The type in which a product sums. Integer layers define CODES, the PTX name of their left matrix's type.
#ifdef CODES
typedef int sum;
typedef int4 sum4;
typedef int8 sum8;
#define SUM_REGISTER "+r"
#else
typedef float sum;
typedef float4 sum4;
typedef float8 sum8;
#define SUM_REGISTER "+f"
#endif
