/* Admission with no Kubernetes API behind it. */
#pragma once

#include "webhook/admission.h"

/* Its assign_ring gives the Ring "train-1" of 4 workers, which pins the image "pinned:1". */
extern const rk_admission ADMISSION;
