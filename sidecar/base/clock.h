#pragma once

#include <stdint.h>

/* Monotonic. */
int64_t rk_now_ms(void);
int64_t rk_now_us(void);

void rk_sleep_ms(int64_t milliseconds);
