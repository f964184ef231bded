//! The calls that go through a provider's table, in the table's order.

/// Hands the list of calls to the macro `$with`. The table's type, the prototypes, the dispatch
/// macros, our own table and the exported functions are all made from this one list.
macro_rules! with_provider_calls {
    ($with:ident) => {
        $with! {
            /// Opens the adapter that this table was registered for.
            fn ia_open(
                name: DAT_NAME_PTR, async_qlen: DAT_COUNT, async_evd: *mut DAT_EVD_HANDLE,
                ia: *mut DAT_IA_HANDLE,
            );
            /// Reports an adapter's async dispatcher, its limits and its provider's abilities.
            fn ia_query(
                ia: DAT_IA_HANDLE, async_evd: *mut DAT_EVD_HANDLE, ia_mask: DAT_IA_ATTR_MASK,
                ia_attr: *mut DAT_IA_ATTR, provider_mask: DAT_PROVIDER_ATTR_MASK,
                provider_attr: *mut DAT_PROVIDER_ATTR,
            );
            /// Closes an adapter. An abrupt close first frees all of its objects.
            fn ia_close(ia: DAT_IA_HANDLE, flags: DAT_CLOSE_FLAGS);
            /// Stores a value with any object.
            fn set_consumer_context(handle: DAT_HANDLE, context: DAT_CONTEXT);
            /// Returns the value stored with an object.
            fn get_consumer_context(handle: DAT_HANDLE, context: *mut DAT_CONTEXT);
            /// Tells what kind of object a handle names.
            fn get_handle_type(handle: DAT_HANDLE, handle_type: *mut DAT_HANDLE_TYPE);
            /// Creates a notification object, with or without an agent.
            fn cno_create(
                ia: DAT_IA_HANDLE, agent: DAT_OS_WAIT_PROXY_AGENT, cno: *mut DAT_CNO_HANDLE,
            );
            /// Replaces or removes the agent.
            fn cno_modify_agent(cno: DAT_CNO_HANDLE, agent: DAT_OS_WAIT_PROXY_AGENT);
            /// Describes a notification object.
            fn cno_query(cno: DAT_CNO_HANDLE, mask: DAT_CNO_PARAM_MASK, param: *mut DAT_CNO_PARAM);
            /// Frees a notification object that no dispatcher uses.
            fn cno_free(cno: DAT_CNO_HANDLE);
            /// Waits until one of its dispatchers has an event, and tells which.
            fn cno_wait(cno: DAT_CNO_HANDLE, timeout: DAT_TIMEOUT, evd: *mut DAT_EVD_HANDLE);
            /// Describes a connection request, private data included.
            fn cr_query(cr: DAT_CR_HANDLE, mask: DAT_CR_PARAM_MASK, param: *mut DAT_CR_PARAM);
            /// Accepts a request on an endpoint, and frees the request.
            fn cr_accept(
                cr: DAT_CR_HANDLE, ep: DAT_EP_HANDLE, private_data_size: DAT_COUNT,
                private_data: DAT_PVOID,
            );
            /// Refuses a request and frees it.
            #[cfg(not(dat2))]
            fn cr_reject(cr: DAT_CR_HANDLE);
            /// Refuses a request and frees it.
            #[cfg(dat2)]
            fn cr_reject(cr: DAT_CR_HANDLE, private_data_size: DAT_COUNT, private_data: DAT_PVOID);
            /// Passes a request to another service point of the same adapter.
            fn cr_handoff(cr: DAT_CR_HANDLE, qualifier: DAT_CONN_QUAL);
            /// Creates an event dispatcher.
            fn evd_create(
                ia: DAT_IA_HANDLE, min_qlen: DAT_COUNT, cno: DAT_CNO_HANDLE, flags: DAT_EVD_FLAGS,
                evd: *mut DAT_EVD_HANDLE,
            );
            /// Describes a dispatcher.
            fn evd_query(evd: DAT_EVD_HANDLE, mask: DAT_EVD_PARAM_MASK, param: *mut DAT_EVD_PARAM);
            /// Replaces or removes the notification object that a dispatcher triggers.
            fn evd_modify_cno(evd: DAT_EVD_HANDLE, cno: DAT_CNO_HANDLE);
            /// Lets a dispatcher trigger its notification object.
            fn evd_enable(evd: DAT_EVD_HANDLE);
            /// Stops a dispatcher from triggering its notification object.
            fn evd_disable(evd: DAT_EVD_HANDLE);
            /// Waits for `threshold` events, takes the first, and tells how many remain.
            fn evd_wait(
                evd: DAT_EVD_HANDLE, timeout: DAT_TIMEOUT, threshold: DAT_COUNT,
                event: *mut DAT_EVENT, nmore: *mut DAT_COUNT,
            );
            /// Changes a dispatcher's length, keeping its events.
            fn evd_resize(evd: DAT_EVD_HANDLE, min_qlen: DAT_COUNT);
            /// Queues a software event.
            fn evd_post_se(evd: DAT_EVD_HANDLE, event: *const DAT_EVENT);
            /// Takes the first event, without waiting.
            fn evd_dequeue(evd: DAT_EVD_HANDLE, event: *mut DAT_EVENT);
            /// Frees a dispatcher that nothing feeds, with its events.
            fn evd_free(evd: DAT_EVD_HANDLE);
            /// Creates an endpoint. Null attributes give the defaults.
            fn ep_create(
                ia: DAT_IA_HANDLE, pz: DAT_PZ_HANDLE, recv_evd: DAT_EVD_HANDLE,
                request_evd: DAT_EVD_HANDLE, connect_evd: DAT_EVD_HANDLE, attr: *const DAT_EP_ATTR,
                ep: *mut DAT_EP_HANDLE,
            );
            /// Describes an endpoint.
            fn ep_query(ep: DAT_EP_HANDLE, mask: DAT_EP_PARAM_MASK, param: *mut DAT_EP_PARAM);
            /// Changes the members that the mask names.
            fn ep_modify(ep: DAT_EP_HANDLE, mask: DAT_EP_PARAM_MASK, param: *const DAT_EP_PARAM);
            /// Starts to connect. The outcome is an event.
            fn ep_connect(
                ep: DAT_EP_HANDLE, address: DAT_IA_ADDRESS_PTR, qualifier: DAT_CONN_QUAL,
                timeout: DAT_TIMEOUT, private_data_size: DAT_COUNT, private_data: DAT_PVOID,
                qos: DAT_QOS, flags: DAT_CONNECT_FLAGS,
            );
            /// Starts to connect to where another endpoint is connected.
            fn ep_dup_connect(
                ep: DAT_EP_HANDLE, connected_ep: DAT_EP_HANDLE, timeout: DAT_TIMEOUT,
                private_data_size: DAT_COUNT, private_data: DAT_PVOID, qos: DAT_QOS,
            );
            /// Ends a connection, or the attempt at one.
            fn ep_disconnect(ep: DAT_EP_HANDLE, flags: DAT_CLOSE_FLAGS);
            /// Sends the segments as one message.
            fn ep_post_send(
                ep: DAT_EP_HANDLE, num_segments: DAT_COUNT, segments: *mut DAT_LMR_TRIPLET,
                cookie: DAT_DTO_COOKIE, flags: DAT_COMPLETION_FLAGS,
            );
            /// Offers the segments for one incoming message.
            fn ep_post_recv(
                ep: DAT_EP_HANDLE, num_segments: DAT_COUNT, segments: *mut DAT_LMR_TRIPLET,
                cookie: DAT_DTO_COOKIE, flags: DAT_COMPLETION_FLAGS,
            );
            /// Fills the segments from the peer's memory.
            fn ep_post_rdma_read(
                ep: DAT_EP_HANDLE, num_segments: DAT_COUNT, segments: *mut DAT_LMR_TRIPLET,
                cookie: DAT_DTO_COOKIE, remote: *const DAT_RMR_TRIPLET,
                flags: DAT_COMPLETION_FLAGS,
            );
            /// Copies the segments into the peer's memory.
            fn ep_post_rdma_write(
                ep: DAT_EP_HANDLE, num_segments: DAT_COUNT, segments: *mut DAT_LMR_TRIPLET,
                cookie: DAT_DTO_COOKIE, remote: *const DAT_RMR_TRIPLET,
                flags: DAT_COMPLETION_FLAGS,
            );
            /// Tells an endpoint's state, and whether its queues are empty.
            fn ep_get_status(
                ep: DAT_EP_HANDLE, state: *mut DAT_EP_STATE, recv_idle: *mut DAT_BOOLEAN,
                request_idle: *mut DAT_BOOLEAN,
            );
            /// Disconnects and frees an endpoint.
            fn ep_free(ep: DAT_EP_HANDLE);
            /// Registers memory. Every output but the handle may be null.
            #[cfg(not(dat2))]
            fn lmr_create(
                ia: DAT_IA_HANDLE, mem_type: DAT_MEM_TYPE, region: DAT_REGION_DESCRIPTION,
                length: DAT_VLEN, pz: DAT_PZ_HANDLE, privileges: DAT_MEM_PRIV_FLAGS,
                lmr: *mut DAT_LMR_HANDLE, lmr_context: *mut DAT_LMR_CONTEXT,
                rmr_context: *mut DAT_RMR_CONTEXT, registered_size: *mut DAT_VLEN,
                registered_address: *mut DAT_VADDR,
            );
            /// Registers memory. Every output but the handle may be null.
            #[cfg(dat2)]
            fn lmr_create(
                ia: DAT_IA_HANDLE, mem_type: DAT_MEM_TYPE, region: DAT_REGION_DESCRIPTION,
                length: DAT_VLEN, pz: DAT_PZ_HANDLE, privileges: DAT_MEM_PRIV_FLAGS,
                va_type: DAT_VA_TYPE, lmr: *mut DAT_LMR_HANDLE, lmr_context: *mut DAT_LMR_CONTEXT,
                rmr_context: *mut DAT_RMR_CONTEXT, registered_size: *mut DAT_VLEN,
                registered_address: *mut DAT_VADDR,
            );
            /// Describes a registration.
            fn lmr_query(lmr: DAT_LMR_HANDLE, mask: DAT_LMR_PARAM_MASK, param: *mut DAT_LMR_PARAM);
            /// Ends a registration.
            fn lmr_free(lmr: DAT_LMR_HANDLE);
            /// Creates an unbound window for the endpoints of a zone.
            fn rmr_create(pz: DAT_PZ_HANDLE, rmr: *mut DAT_RMR_HANDLE);
            /// Describes a window.
            fn rmr_query(rmr: DAT_RMR_HANDLE, mask: DAT_RMR_PARAM_MASK, param: *mut DAT_RMR_PARAM);
            /// Opens a window on a segment, under a new key. A length of zero unbinds it.
            #[cfg(not(dat2))]
            fn rmr_bind(
                rmr: DAT_RMR_HANDLE, segment: *const DAT_LMR_TRIPLET,
                privileges: DAT_MEM_PRIV_FLAGS, ep: DAT_EP_HANDLE, cookie: DAT_RMR_COOKIE,
                flags: DAT_COMPLETION_FLAGS, rmr_context: *mut DAT_RMR_CONTEXT,
            );
            /// Opens a window on a segment, under a new key. A length of zero unbinds it.
            #[cfg(dat2)]
            fn rmr_bind(
                rmr: DAT_RMR_HANDLE, lmr: DAT_LMR_HANDLE, segment: *const DAT_LMR_TRIPLET,
                privileges: DAT_MEM_PRIV_FLAGS, va_type: DAT_VA_TYPE, ep: DAT_EP_HANDLE,
                cookie: DAT_RMR_COOKIE, flags: DAT_COMPLETION_FLAGS,
                rmr_context: *mut DAT_RMR_CONTEXT,
            );
            /// Unbinds and frees a window.
            fn rmr_free(rmr: DAT_RMR_HANDLE);
            /// Listens on a qualifier.
            fn psp_create(
                ia: DAT_IA_HANDLE, qualifier: DAT_CONN_QUAL, evd: DAT_EVD_HANDLE,
                flags: DAT_PSP_FLAGS, psp: *mut DAT_PSP_HANDLE,
            );
            /// Describes a public service point.
            fn psp_query(psp: DAT_PSP_HANDLE, mask: DAT_PSP_PARAM_MASK, param: *mut DAT_PSP_PARAM);
            /// Stops listening. Connections stay up.
            fn psp_free(psp: DAT_PSP_HANDLE);
            /// Listens on a qualifier for one request, on behalf of one endpoint.
            fn rsp_create(
                ia: DAT_IA_HANDLE, qualifier: DAT_CONN_QUAL, ep: DAT_EP_HANDLE,
                evd: DAT_EVD_HANDLE, rsp: *mut DAT_RSP_HANDLE,
            );
            /// Describes a reserved service point.
            fn rsp_query(rsp: DAT_RSP_HANDLE, mask: DAT_RSP_PARAM_MASK, param: *mut DAT_RSP_PARAM);
            /// Frees a reserved service point.
            fn rsp_free(rsp: DAT_RSP_HANDLE);
            /// Creates a protection zone.
            fn pz_create(ia: DAT_IA_HANDLE, pz: *mut DAT_PZ_HANDLE);
            /// Describes a protection zone.
            fn pz_query(pz: DAT_PZ_HANDLE, mask: DAT_PZ_PARAM_MASK, param: *mut DAT_PZ_PARAM);
            /// Frees a protection zone that nothing uses.
            fn pz_free(pz: DAT_PZ_HANDLE);
            /// Listens on a free qualifier, and tells which.
            fn psp_create_any(
                ia: DAT_IA_HANDLE, qualifier: *mut DAT_CONN_QUAL, evd: DAT_EVD_HANDLE,
                flags: DAT_PSP_FLAGS, psp: *mut DAT_PSP_HANDLE,
            );
            /// Makes a disconnected endpoint ready to connect again.
            fn ep_reset(ep: DAT_EP_HANDLE);
            /// Ends the current wait on a dispatcher, and refuses later ones.
            fn evd_set_unwaitable(evd: DAT_EVD_HANDLE);
            /// Allows waits again.
            fn evd_clear_unwaitable(evd: DAT_EVD_HANDLE);
            /// Makes local stores visible to a peer's RDMA read.
            fn lmr_sync_rdma_read(
                ia: DAT_IA_HANDLE, segments: *const DAT_LMR_TRIPLET, num_segments: DAT_VLEN,
            );
            /// Makes a peer's RDMA write visible to local loads.
            fn lmr_sync_rdma_write(
                ia: DAT_IA_HANDLE, segments: *const DAT_LMR_TRIPLET, num_segments: DAT_VLEN,
            );
            /// Creates an endpoint that receives from a shared queue.
            fn ep_create_with_srq(
                ia: DAT_IA_HANDLE, pz: DAT_PZ_HANDLE, recv_evd: DAT_EVD_HANDLE,
                request_evd: DAT_EVD_HANDLE, connect_evd: DAT_EVD_HANDLE, srq: DAT_SRQ_HANDLE,
                attr: *const DAT_EP_ATTR, ep: *mut DAT_EP_HANDLE,
            );
            /// Tells how many receive buffers an endpoint holds.
            fn ep_recv_query(ep: DAT_EP_HANDLE, allocated: *mut DAT_COUNT, span: *mut DAT_COUNT);
            /// Sets how many shared buffers an endpoint may hold before a warning, and before it breaks.
            fn ep_set_watermark(ep: DAT_EP_HANDLE, soft: DAT_COUNT, hard: DAT_COUNT);
            /// Creates a shared receive queue.
            fn srq_create(
                ia: DAT_IA_HANDLE, pz: DAT_PZ_HANDLE, attr: *mut DAT_SRQ_ATTR,
                srq: *mut DAT_SRQ_HANDLE,
            );
            /// Frees a shared receive queue that no endpoint uses.
            fn srq_free(srq: DAT_SRQ_HANDLE);
            /// Offers the segments for one message to any endpoint of the queue.
            fn srq_post_recv(
                srq: DAT_SRQ_HANDLE, num_segments: DAT_COUNT, segments: *mut DAT_LMR_TRIPLET,
                cookie: DAT_DTO_COOKIE,
            );
            /// Describes a shared receive queue.
            fn srq_query(srq: DAT_SRQ_HANDLE, mask: DAT_SRQ_PARAM_MASK, param: *mut DAT_SRQ_PARAM);
            /// Changes the depth of a shared receive queue.
            fn srq_resize(srq: DAT_SRQ_HANDLE, max_recv_dtos: DAT_COUNT);
            /// Asks for one async event when fewer buffers than this remain.
            fn srq_set_lw(srq: DAT_SRQ_HANDLE, low_watermark: DAT_COUNT);
            /// Listens on a socket address.
            #[cfg(dat2)]
            fn csp_create(
                ia: DAT_IA_HANDLE, comm: *mut DAT_COMM, address: DAT_IA_ADDRESS_PTR,
                evd: DAT_EVD_HANDLE, csp: *mut DAT_CSP_HANDLE,
            );
            /// Describes a common service point.
            #[cfg(dat2)]
            fn csp_query(csp: DAT_CSP_HANDLE, mask: DAT_CSP_PARAM_MASK, param: *mut DAT_CSP_PARAM);
            /// Frees a common service point.
            #[cfg(dat2)]
            fn csp_free(csp: DAT_CSP_HANDLE);
            /// Starts to connect to a socket address, port included.
            #[cfg(dat2)]
            fn ep_common_connect(
                ep: DAT_EP_HANDLE, address: DAT_IA_ADDRESS_PTR, timeout: DAT_TIMEOUT,
                private_data_size: DAT_COUNT, private_data: DAT_PVOID,
            );
            /// Creates an unbound window for the one endpoint that will bind it.
            #[cfg(dat2)]
            fn rmr_create_for_ep(pz: DAT_PZ_HANDLE, rmr: *mut DAT_RMR_HANDLE);
            /// Sends a message whose arrival unbinds one of the peer's windows.
            #[cfg(dat2)]
            fn ep_post_send_with_invalidate(
                ep: DAT_EP_HANDLE, num_segments: DAT_COUNT, segments: *mut DAT_LMR_TRIPLET,
                cookie: DAT_DTO_COOKIE, flags: DAT_COMPLETION_FLAGS, invalidate: DAT_BOOLEAN,
                rmr_context: DAT_RMR_CONTEXT,
            );
            /// Fills a local window from the peer's memory.
            #[cfg(dat2)]
            fn ep_post_rdma_read_to_rmr(
                ep: DAT_EP_HANDLE, local: *const DAT_RMR_TRIPLET, cookie: DAT_DTO_COOKIE,
                remote: *const DAT_RMR_TRIPLET, flags: DAT_COMPLETION_FLAGS,
            );
            /// Creates a notification object with a descriptor that polls readable when it is triggered.
            #[cfg(dat2)]
            fn cno_fd_create(ia: DAT_IA_HANDLE, fd: *mut DAT_FD, cno: *mut DAT_CNO_HANDLE);
            /// Takes the pending trigger, and tells which dispatcher caused it.
            #[cfg(dat2)]
            fn cno_trigger(cno: DAT_CNO_HANDLE, evd: *mut DAT_EVD_HANDLE);
            /// Tells whether the named adapter backs this one up.
            #[cfg(dat2)]
            fn ia_ha_related(ia: DAT_IA_HANDLE, name: DAT_NAME_PTR, related: *mut DAT_BOOLEAN);
            /// Runs an operation of `dat_extension_op`.
            #[cfg(dat2)]
            fn handle_extendedop(handle: DAT_HANDLE, op: DAT_EXTENDED_OP, args: va_list);
        }
    };
}
pub(crate) use with_provider_calls;
