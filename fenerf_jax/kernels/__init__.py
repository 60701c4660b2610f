"""Fast implementations of the sine, matmul, convolution and field, and each platform's choice."""
