import tests  # noqa: F401 (first of all: it turns on Triton's interpreter where there is no GPU)
