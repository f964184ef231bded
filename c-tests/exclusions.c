/* Every case that does not apply somewhere, and why. The runner prints the reason as it skips one. */
#include "suite.h"

const Exclusion exclusions[] = {
    {0},
};
