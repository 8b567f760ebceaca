/* What a trainer declares in init, and all must share: lines of "key=value", sorted by key, with
 * no '=' in a key. A newline in either is written as "\n", and a backslash as "\\". */
#pragma once

enum {
    RK_ENVIRONMENT_SIZE = 4096
}; /* with its NUL */
