// Makes depthwise.cl and conv_direct.cl read codes less their zero points.
#define input_load(image, y, x, channel) (CONVERT_INPUT(codes_load(image, y, x, channel)) - (int)*input_zero)
#define weights_load(i, j, c, feature) (CONVERT(filters_load(i, j, c, feature)) - CONVERT(zeros_load(feature)))
