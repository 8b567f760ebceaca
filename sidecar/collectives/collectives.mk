# -O2 leaves most loops scalar. Nothing reads the floating-point exception flags, and a compiler that
# knows so may compute both sides of a choice, as vectors must. Neither flag changes a result.
$(call objects,sidecar/collectives/kernels.c): COMPILE += -O3 -fno-trapping-math
