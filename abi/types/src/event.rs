//! Events, event dispatchers (EVD) and consumer notification objects (CNO).

use super::*;

c_enum! {
    /// What an event reports, and so which member of `DAT_EVENT_DATA` applies.
    enum DAT_EVENT_NUMBER {
        DAT_DTO_COMPLETION_EVENT = 1,
        DAT_RMR_BIND_COMPLETION_EVENT = 0x1001,
        DAT_CONNECTION_REQUEST_EVENT = 0x2001,
        DAT_CONNECTION_EVENT_ESTABLISHED = 0x4001,
        DAT_CONNECTION_EVENT_PEER_REJECTED = 0x4002,
        DAT_CONNECTION_EVENT_NON_PEER_REJECTED = 0x4003,
        DAT_CONNECTION_EVENT_ACCEPT_COMPLETION_ERROR = 0x4004,
        DAT_CONNECTION_EVENT_DISCONNECTED = 0x4005,
        DAT_CONNECTION_EVENT_BROKEN = 0x4006,
        DAT_CONNECTION_EVENT_TIMED_OUT = 0x4007,
        DAT_CONNECTION_EVENT_UNREACHABLE = 0x4008,
        DAT_ASYNC_ERROR_EVD_OVERFLOW = 0x8001,
        DAT_ASYNC_ERROR_IA_CATASTROPHIC = 0x8002,
        DAT_ASYNC_ERROR_EP_BROKEN = 0x8003,
        DAT_ASYNC_ERROR_TIMED_OUT = 0x8004,
        DAT_ASYNC_ERROR_PROVIDER_INTERNAL_ERROR = 0x8005,
        #[cfg(dat2)]
        DAT_HA_DOWN_TO_1 = 0x8101,
        #[cfg(dat2)]
        DAT_HA_UP_TO_MULTI_PATH = 0x8102,
        DAT_SOFTWARE_EVENT = 0x1_0001,
        #[cfg(dat2)]
        DAT_EXTENSION_EVENT = 0x2_0000,
        #[cfg(dat2)]
        DAT_IB_EXTENSION_RANGE_BASE = 0x4_0000,
        #[cfg(dat2)]
        DAT_IW_EXTENSION_RANGE_BASE = 0x8_0000,
    }
}

c_enum! {
    /// The kind of data transfer operation (DTO) that completed.
    #[cfg(dat2)]
    enum DAT_DTOS {
        DAT_DTO_SEND,
        DAT_DTO_RDMA_WRITE,
        DAT_DTO_RDMA_READ,
        DAT_DTO_RECEIVE,
        DAT_DTO_RECEIVE_WITH_INVALIDATE,
        DAT_DTO_BIND_MW,
        DAT_DTO_LMR_FMR,
        DAT_DTO_LMR_INVALIDATE,
        DAT_DTO_EXTENSION_BASE,
    }
}

c_enum! {
    enum DAT_DTO_COMPLETION_STATUS {
        DAT_DTO_SUCCESS,
        DAT_DTO_ERR_FLUSHED,
        DAT_DTO_ERR_LOCAL_LENGTH,
        DAT_DTO_ERR_LOCAL_EP,
        DAT_DTO_ERR_LOCAL_PROTECTION,
        DAT_DTO_ERR_BAD_RESPONSE,
        DAT_DTO_ERR_REMOTE_ACCESS,
        DAT_DTO_ERR_REMOTE_RESPONDER,
        DAT_DTO_ERR_TRANSPORT,
        DAT_DTO_ERR_RECEIVER_NOT_READY,
        DAT_DTO_ERR_PARTIAL_PACKET,
        DAT_RMR_OPERATION_FAILED,
        #[cfg(dat2)]
        DAT_DTO_ERR_LOCAL_MM_ERROR,
    }
}

pub const DAT_DTO_LENGTH_ERROR: DAT_DTO_COMPLETION_STATUS = DAT_DTO_ERR_LOCAL_LENGTH;
pub const DAT_DTO_FAILURE: DAT_DTO_COMPLETION_STATUS = DAT_DTO_ERR_FLUSHED;
pub const DAT_RMR_BIND_SUCCESS: DAT_DTO_COMPLETION_STATUS = DAT_DTO_SUCCESS;
pub const DAT_RMR_BIND_FAILURE: DAT_DTO_COMPLETION_STATUS = DAT_DTO_ERR_FLUSHED;

/// A send, receive or RDMA operation has ended.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_DTO_COMPLETION_EVENT_DATA {
    pub ep_handle: DAT_EP_HANDLE,
    pub user_cookie: DAT_DTO_COOKIE,
    pub status: DAT_DTO_COMPLETION_STATUS,
    #[cfg(not(dat2))]
    pub transfered_length: DAT_VLEN,
    #[cfg(dat2)]
    pub transfered_length: DAT_SEG_LENGTH,
    #[cfg(dat2)]
    pub operation: DAT_DTOS,
    #[cfg(dat2)]
    pub rmr_context: DAT_RMR_CONTEXT,
}

/// A `dat_rmr_bind` has ended.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_RMR_BIND_COMPLETION_EVENT_DATA {
    pub rmr_handle: DAT_RMR_HANDLE,
    pub user_cookie: DAT_RMR_COOKIE,
    pub status: DAT_DTO_COMPLETION_STATUS,
}

/// A peer asks to connect.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_CR_ARRIVAL_EVENT_DATA {
    pub sp_handle: DAT_SP_HANDLE,
    pub local_ia_address_ptr: DAT_IA_ADDRESS_PTR,
    pub conn_qual: DAT_CONN_QUAL,
    pub cr_handle: DAT_CR_HANDLE,
    #[cfg(dat2)]
    pub truncate_flag: DAT_BOOLEAN,
}

/// A connection was made, refused or ended.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_CONNECTION_EVENT_DATA {
    pub ep_handle: DAT_EP_HANDLE,
    pub private_data_size: DAT_COUNT,
    pub private_data: DAT_PVOID,
}

/// A fault outside any call. `reason` is from the list for the handle's kind.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_ASYNCH_ERROR_EVENT_DATA {
    pub dat_handle: DAT_HANDLE,
    pub reason: DAT_COUNT,
}

c_enum! {
    enum DAT_IA_ASYNC_ERROR_REASON {
        DAT_IA_CATASTROPHIC_ERROR,
        DAT_IA_OTHER_ERROR,
    }
}

c_enum! {
    enum DAT_EP_ASYNC_ERROR_REASON {
        DAT_EP_TRANSFER_TO_ERROR,
        DAT_EP_OTHER_ERROR,
        DAT_SRQ_SOFT_HIGH_WATERMARK_EVENT,
    }
}

c_enum! {
    enum DAT_EVD_ASYNC_ERROR_REASON {
        DAT_EVD_OVERFLOW_ERROR,
        DAT_EVD_OTHER_ERROR,
    }
}

c_enum! {
    enum DAT_SRQ_ASYNC_ERROR_REASON {
        DAT_SRQ_TRANSFER_TO_ERROR,
        DAT_SRQ_OTHER_ERROR,
        DAT_SRQ_LOW_WATERMARK_EVENT,
    }
}

c_enum! {
    enum DAT_LMR_ASYNC_ERROR_REASON {
        DAT_LMR_OTHER_ERROR,
    }
}

c_enum! {
    enum DAT_RMR_ASYNC_ERROR_REASON {
        DAT_RMR_OTHER_ERROR,
    }
}

c_enum! {
    enum DAT_PZ_ASYNC_ERROR_REASON {
        DAT_PZ_OTHER_ERROR,
    }
}

/// What `dat_evd_post_se` was given.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_SOFTWARE_EVENT_DATA {
    pub pointer: DAT_PVOID,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub union DAT_EVENT_DATA {
    pub dto_completion_event_data: DAT_DTO_COMPLETION_EVENT_DATA,
    pub rmr_completion_event_data: DAT_RMR_BIND_COMPLETION_EVENT_DATA,
    pub cr_arrival_event_data: DAT_CR_ARRIVAL_EVENT_DATA,
    pub connect_event_data: DAT_CONNECTION_EVENT_DATA,
    pub asynch_error_event_data: DAT_ASYNCH_ERROR_EVENT_DATA,
    pub software_event_data: DAT_SOFTWARE_EVENT_DATA,
}

/// One entry of an event dispatcher.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_EVENT {
    pub event_number: DAT_EVENT_NUMBER,
    pub evd_handle: DAT_EVD_HANDLE,
    pub event_data: DAT_EVENT_DATA,
    #[cfg(dat2)]
    pub event_extension_data: [DAT_UINT64; 8],
}

c_enum! {
    /// The streams of events that a dispatcher takes.
    enum DAT_EVD_FLAGS {
        DAT_EVD_SOFTWARE_FLAG = 1,
        DAT_EVD_CR_FLAG = 0x10,
        DAT_EVD_DTO_FLAG = 0x20,
        DAT_EVD_CONNECTION_FLAG = 0x40,
        DAT_EVD_RMR_BIND_FLAG = 0x80,
        DAT_EVD_ASYNC_FLAG = 0x100,
        DAT_EVD_DEFAULT_FLAG = 0x1F0,
        #[cfg(dat2)]
        DAT_EVD_EXTENSION_BASE = 0x200,
    }
}

c_enum! {
    enum DAT_EVD_STATE {
        DAT_EVD_STATE_ENABLED = 1,
        DAT_EVD_STATE_DISABLED = 2,
        DAT_EVD_STATE_WAITABLE = 4,
        DAT_EVD_STATE_UNWAITABLE = 8,
        DAT_EVD_STATE_CONFIG_NOTIFY = 0x10,
        DAT_EVD_STATE_CONFIG_SOLICITED = 0x20,
        DAT_EVD_STATE_CONFIG_THRESHOLD = 0x30,
    }
}

/// What `dat_evd_query` reports.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_EVD_PARAM {
    pub ia_handle: DAT_IA_HANDLE,
    pub evd_qlen: DAT_COUNT,
    pub evd_state: DAT_EVD_STATE,
    pub cno_handle: DAT_CNO_HANDLE,
    pub evd_flags: DAT_EVD_FLAGS,
}

c_enum! {
    enum DAT_EVD_PARAM_MASK {
        DAT_EVD_FIELD_IA_HANDLE = 1,
        DAT_EVD_FIELD_EVD_QLEN = 2,
        DAT_EVD_FIELD_EVD_STATE = 4,
        DAT_EVD_FIELD_CNO = 8,
        DAT_EVD_FIELD_EVD_FLAGS = 0x10,
        DAT_EVD_FIELD_ALL = 0x1F,
    }
}

/// Called with its instance data and the dispatcher that triggered the CNO.
pub type DAT_AGENT_FUNC = Option<unsafe extern "C" fn(DAT_PVOID, DAT_EVD_HANDLE)>;

/// A function to call when a CNO is triggered.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_OS_WAIT_PROXY_AGENT {
    pub instance_data: DAT_PVOID,
    pub proxy_agent_func: DAT_AGENT_FUNC,
}

c_enum! {
    /// Which member of `DAT_CNO_PROXY` applies.
    #[cfg(dat2)]
    enum DAT_PROXY_TYPE {
        DAT_PROXY_TYPE_NONE,
        DAT_PROXY_TYPE_AGENT,
        DAT_PROXY_TYPE_FD,
    }
}

/// How a CNO passes on its triggers.
#[cfg(dat2)]
#[repr(C)]
#[derive(Clone, Copy)]
pub union DAT_CNO_PROXY {
    pub agent: DAT_OS_WAIT_PROXY_AGENT,
    pub fd: DAT_FD,
    pub none: DAT_PVOID,
}

/// What `dat_cno_query` reports.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_CNO_PARAM {
    pub ia_handle: DAT_IA_HANDLE,
    #[cfg(not(dat2))]
    pub agent: DAT_OS_WAIT_PROXY_AGENT,
    #[cfg(dat2)]
    pub proxy_type: DAT_PROXY_TYPE,
    #[cfg(dat2)]
    pub proxy: DAT_CNO_PROXY,
}

c_enum! {
    enum DAT_CNO_PARAM_MASK {
        DAT_CNO_FIELD_IA_HANDLE = 1,
        #[cfg(not(dat2))]
        DAT_CNO_FIELD_AGENT = 2,
        #[cfg(not(dat2))]
        DAT_CNO_FIELD_ALL = 3,
        #[cfg(dat2)]
        DAT_CNO_FIELD_PROXY_TYPE = 2,
        #[cfg(dat2)]
        DAT_CNO_FIELD_PROXY = 3,
        #[cfg(dat2)]
        DAT_CNO_FIELD_ALL = 4,
    }
}
