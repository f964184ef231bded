/* The DAT user-level API: the one header that a program needs. */
/* Made by `make headers` from abi/types and abi/headers: do not edit. */
/* SPDX-License-Identifier: MIT OR Apache-2.0 */

#ifndef DAT1_UDAT_H
#define DAT1_UDAT_H

#include "dat_calls.h"
#include "dat_registry.h"

#endif
