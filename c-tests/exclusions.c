/* Every case that does not apply somewhere, and why. The runner prints the reason as it skips one. */
#include "suite.h"

const Exclusion exclusions[] = {
    {"disconnect_does_not_overtake_an_establishment_that_has_come", VERBS, "the kernel orders these events"},
    {"disconnect_does_not_overtake_an_establishment_that_has_come", TCP, "the callee is established first"},
    {"disconnect_by_a_callee_does_not_overtake_the_callers_establishment", VERBS, "the kernel orders these events"},
    {"cancellation_waits_for_transfers_too", VERBS, "not promised: a driver's post may act on it"},
    {"keys_follow_no_sequence", VERBS, "the device chooses its keys"},
    {"rmr_limits_the_range", SOFT_ROCE, "the driver checks the bounds of the LMR, not of the window"},
    {"peer_scribbling_on_shared_memory_harms_only_its_connection", TCP | VERBS, "no memory is shared"},
    {"peer_scribbling_on_shared_memory_harms_only_its_connection", VALGRIND,
     "valgrind's mremap cannot duplicate a mapping"},
    {"cross_process_copy_forbidden_from_the_start", TCP | VERBS, "only shm copies between processes"},
    {"cross_process_copy_forbidden_on_one_side_later", TCP | VERBS, "only shm copies between processes"},
    {"cross_process_copy_forbidden_from_the_start", VALGRIND, "valgrind has no seccomp"},
    {"cross_process_copy_forbidden_on_one_side_later", VALGRIND, "valgrind has no seccomp"},
    {"no_descriptors_fails_an_accept_cleanly", VALGRIND,
     "valgrind imitates the limit by accepting a caller and closing it"},
    {"cross_process_copy_switched_off", TCP | VERBS, "only shm copies between processes"},
    {"stream_goes_on_where_splicing_is_refused", SHM | AUTO | VERBS, "only tcp splices"},
    {"stream_makes_no_splice_when_that_is_switched_off", SHM | AUTO | VERBS, "only tcp splices"},
    {"stream_goes_on_where_splicing_is_refused", VALGRIND, "valgrind has no seccomp"},
    {"stream_makes_no_splice_when_that_is_switched_off", VALGRIND, "valgrind has no seccomp"},
    {"checksums_asked_for_by_one_side", SHM | AUTO | VERBS, "only tcp has optional checksums"},
    {"user_of_another_id_is_turned_away", TCP | AUTO | VERBS, "a network connection has no user"},
    {"loopback_down_works_or_is_named", VERBS, "a device does not use loopback"},
    {0},
};
