/* Another name for udat.h. */
/* Made by `make headers` from abi/types and abi/headers: do not edit. */
/* SPDX-License-Identifier: MIT OR Apache-2.0 */

#ifndef DAT2_UDAT_REDIRECTION_H
#define DAT2_UDAT_REDIRECTION_H

#include "udat.h"

#endif
