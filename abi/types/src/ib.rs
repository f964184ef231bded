//! The InfiniBand extensions: atomics, immediate data, datagrams and collectives.

use std::ffi::c_uint;

use super::*;

/// An address handle of libibverbs; opaque here.
type ibv_ah = c_void;

pub const DAT_IB_EXTENSION_VERSION: DAT_COUNT = 209;

c_enum! {
    /// Operations of `dat_extension_op`.
    enum DAT_IB_OP {
        DAT_IB_FETCH_AND_ADD_OP = 0,
        DAT_IB_CMP_AND_SWAP_OP = 1,
        DAT_IB_RDMA_WRITE_IMMED_OP = 2,
        DAT_IB_UD_SEND_OP = 3,
        DAT_IB_QUERY_COUNTERS_OP = 4,
        DAT_IB_PRINT_COUNTERS_OP = 5,
        DAT_IB_COLLECTIVE_CREATE_MEMBER_OP = 6,
        DAT_IB_COLLECTIVE_FREE_MEMBER_OP = 7,
        DAT_IB_COLLECTIVE_CREATE_GROUP_OP = 8,
        DAT_IB_COLLECTIVE_FREE_GROUP_OP = 9,
        DAT_IB_COLLECTIVE_SET_CLOCK_OP = 10,
        DAT_IB_COLLECTIVE_READ_CLOCK_OP = 11,
        DAT_IB_COLLECTIVE_SCATTER_OP = 12,
        DAT_IB_COLLECTIVE_SCATTERV_OP = 13,
        DAT_IB_COLLECTIVE_GATHER_OP = 14,
        DAT_IB_COLLECTIVE_GATHERV_OP = 15,
        DAT_IB_COLLECTIVE_ALLGATHER_OP = 16,
        DAT_IB_COLLECTIVE_ALLGATHERV_OP = 17,
        DAT_IB_COLLECTIVE_ALLTOALL_OP = 18,
        DAT_IB_COLLECTIVE_ALLTOALLV_OP = 19,
        DAT_IB_COLLECTIVE_REDUCE_OP = 20,
        DAT_IB_COLLECTIVE_ALLREDUCE_OP = 21,
        DAT_IB_COLLECTIVE_REDUCE_SCATTER_OP = 22,
        DAT_IB_COLLECTIVE_SCAN_OP = 23,
        DAT_IB_COLLECTIVE_BROADCAST_OP = 24,
        DAT_IB_COLLECTIVE_BARRIER_OP = 25,
        DAT_IB_START_COUNTERS_OP = 26,
        DAT_IB_STOP_COUNTERS_OP = 27,
        DAT_IB_UD_CM_FREE_OP = 28,
        DAT_IB_UD_AH_FREE_OP = 29,
        DAT_IB_OPEN_QUERY_OP = 0x1000,
        DAT_IB_CLOSE_QUERY_OP = 0x2000,
    }
}

pub const DAT_QUERY_COUNTERS_OP: DAT_IB_OP = DAT_IB_QUERY_COUNTERS_OP;
pub const DAT_PRINT_COUNTERS_OP: DAT_IB_OP = DAT_IB_PRINT_COUNTERS_OP;

c_enum! {
    /// Continues `DAT_EVENT_NUMBER`.
    enum DAT_IB_EVENT_NUMBER {
        DAT_IB_DTO_EVENT = 0x4_0000,
        DAT_IB_UD_CONNECTION_REQUEST_EVENT = 0x4_0001,
        DAT_IB_UD_CONNECTION_EVENT_ESTABLISHED = 0x4_0002,
        DAT_IB_UD_CONNECTION_REJECT_EVENT = 0x4_0003,
        DAT_IB_UD_CONNECTION_ERROR_EVENT = 0x4_0004,
        DAT_IB_COLLECTIVE_EVENT = 0x4_0005,
    }
}

c_enum! {
    /// What an extension event reports.
    enum DAT_IB_EXT_TYPE {
        DAT_IB_FETCH_AND_ADD,
        DAT_IB_CMP_AND_SWAP,
        DAT_IB_RDMA_WRITE_IMMED,
        DAT_IB_RDMA_WRITE_IMMED_DATA,
        DAT_IB_RECV_IMMED_DATA,
        DAT_IB_UD_CONNECT_REQUEST,
        DAT_IB_UD_REMOTE_AH,
        DAT_IB_UD_PASSIVE_REMOTE_AH,
        DAT_IB_UD_SEND,
        DAT_IB_UD_RECV,
        DAT_IB_UD_CONNECT_REJECT,
        DAT_IB_UD_CONNECT_ERROR,
        DAT_IB_COLLECTIVE_CREATE_STATUS,
        DAT_IB_COLLECTIVE_CREATE_DATA,
        DAT_IB_COLLECTIVE_CLOCK_SET_STATUS,
        DAT_IB_COLLECTIVE_SCATTER_STATUS,
        DAT_IB_COLLECTIVE_SCATTERV_STATUS,
        DAT_IB_COLLECTIVE_GATHER_STATUS,
        DAT_IB_COLLECTIVE_GATHERV_STATUS,
        DAT_IB_COLLECTIVE_ALLGATHER_STATUS,
        DAT_IB_COLLECTIVE_ALLGATHERV_STATUS,
        DAT_IB_COLLECTIVE_ALLTOALL_STATUS,
        DAT_IB_COLLECTIVE_ALLTOALLV_STATUS,
        DAT_IB_COLLECTIVE_REDUCE_STATUS,
        DAT_IB_COLLECTIVE_ALLREDUCE_STATUS,
        DAT_IB_COLLECTIVE_REDUCE_SCATTER_STATUS,
        DAT_IB_COLLECTIVE_SCAN_STATUS,
        DAT_IB_COLLECTIVE_BROADCAST_STATUS,
        DAT_IB_COLLECTIVE_BARRIER_STATUS,
    }
}

c_enum! {
    enum DAT_IB_STATUS {
        DAT_OP_SUCCESS,
        DAT_IB_OP_ERR,
        DAT_IB_COLL_COMP_ERR,
    }
}

c_enum! {
    /// Continues `DAT_RETURN_TYPE`.
    enum DAT_IB_RETURN {
        DAT_IB_ERR = 0x1000_0000,
        DAT_IB_COLLECTIVE_ERR = 0x1000_0001,
    }
}

c_enum! {
    /// Continues `DAT_DTOS`.
    enum DAT_IB_DTOS {
        DAT_IB_DTO_RDMA_WRITE_IMMED = 8,
        DAT_IB_DTO_RECV_IMMED = 9,
        DAT_IB_DTO_FETCH_ADD = 10,
        DAT_IB_DTO_CMP_SWAP = 11,
        DAT_IB_DTO_RECV_MSG_IMMED = 12,
        DAT_IB_DTO_SEND_UD = 13,
        DAT_IB_DTO_RECV_UD = 14,
        DAT_IB_DTO_RECV_UD_IMMED = 15,
        DAT_IB_DTO_COLLECTIVES = 16,
    }
}

c_enum! {
    /// Continues `DAT_HANDLE_TYPE`.
    enum DAT_IB_HANDLE_TYPE {
        DAT_IB_HANDLE_TYPE_EXT = 12,
        DAT_IB_HANDLE_TYPE_COLLECTIVE = 13,
    }
}

c_enum! {
    /// Continues `DAT_EVD_FLAGS`.
    enum DAT_IB_EVD_EXTENSION_FLAGS {
        DAT_IB_EVD_EXTENSION_FLAG = 0x200,
    }
}

c_enum! {
    /// Continues `DAT_MEM_PRIV_FLAGS`.
    enum DAT_IB_MEM_PRIV_FLAGS {
        DAT_IB_MEM_PRIV_REMOTE_ATOMIC = 0x40,
    }
}

c_enum! {
    /// Continues `DAT_SERVICE_TYPE`.
    enum DAT_IB_SERVICE_TYPE {
        DAT_IB_SERVICE_TYPE_UD = 1,
    }
}

/// The destination of a datagram.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_IB_ADDR_HANDLE {
    pub ah: *mut ibv_ah,
    pub qpn: DAT_UINT32,
    pub ia_addr: DAT_SOCK_ADDR6,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_IB_IMMED_DATA {
    pub data: DAT_UINT32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub union DAT_IB_EVENT_VALUE {
    pub immed: DAT_IB_IMMED_DATA,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_IB_COLLECTIVE_EVENT_DATA {
    pub handle: DAT_HANDLE,
    pub context: DAT_CONTEXT,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub union DAT_IB_EVENT_DETAIL {
    pub remote_ah: DAT_IB_ADDR_HANDLE,
    pub coll: DAT_IB_COLLECTIVE_EVENT_DATA,
}

/// Lies over `event_extension_data` in an extension event.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_IB_EXTENSION_EVENT_DATA {
    pub r#type: DAT_IB_EXT_TYPE,
    pub status: DAT_IB_STATUS,
    pub val: DAT_IB_EVENT_VALUE,
    pub anonymous: DAT_IB_EVENT_DETAIL,
    pub context: DAT_CONTEXT,
}

pub type DAT_IB_COLLECTIVE_HANDLE = DAT_HANDLE;
pub type DAT_IB_COLLECTIVE_RANK = c_uint;
pub type DAT_IB_COLLECTIVE_ID = c_uint;
pub type DAT_IB_COLLECTIVE_MEMBER = *mut c_void;

/// How the ranks of a group lie on nodes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_IB_COLLECTIVE_GROUP {
    pub local_size: c_int,
    pub local_rank: c_int,
    pub local_ranks: *mut c_int,
    pub external_size: c_int,
    pub external_rank: c_int,
    pub external_ranks: *mut c_int,
    pub intranode_table: *mut c_int,
    pub internode_table: *mut c_int,
    pub is_comm_world: c_int,
}

c_enum! {
    enum DAT_IB_COLLECTIVE_DATA_TYPE {
        DAT_IB_COLLECTIVE_TYPE_INT8,
        DAT_IB_COLLECTIVE_TYPE_UINT8,
        DAT_IB_COLLECTIVE_TYPE_INT16,
        DAT_IB_COLLECTIVE_TYPE_UINT16,
        DAT_IB_COLLECTIVE_TYPE_INT32,
        DAT_IB_COLLECTIVE_TYPE_UINT32,
        DAT_IB_COLLECTIVE_TYPE_INT64,
        DAT_IB_COLLECTIVE_TYPE_UINT64,
        DAT_IB_COLLECTIVE_TYPE_FLOAT,
        DAT_IB_COLLECTIVE_TYPE_DOUBLE,
        DAT_IB_COLLECTIVE_TYPE_LONG_DOUBLE,
        DAT_IB_COLLECTIVE_TYPE_SHORT_INT,
        DAT_IB_COLLECTIVE_TYPE_2INT,
        DAT_IB_COLLECTIVE_TYPE_FLOAT_INT,
        DAT_IB_COLLECTIVE_TYPE_LONG_INT,
        DAT_IB_COLLECTIVE_TYPE_DOUBLE_INT,
    }
}

c_enum! {
    enum DAT_IB_COLLECTIVE_REDUCE_DATA_OP {
        DAT_IB_COLLECTIVE_REDUCE_OP_MAX,
        DAT_IB_COLLECTIVE_REDUCE_OP_MIN,
        DAT_IB_COLLECTIVE_REDUCE_OP_SUM,
        DAT_IB_COLLECTIVE_REDUCE_OP_PROD,
        DAT_IB_COLLECTIVE_REDUCE_OP_LAND,
        DAT_IB_COLLECTIVE_REDUCE_OP_BAND,
        DAT_IB_COLLECTIVE_REDUCE_OP_LOR,
        DAT_IB_COLLECTIVE_REDUCE_OP_BOR,
        DAT_IB_COLLECTIVE_REDUCE_OP_LXOR,
        DAT_IB_COLLECTIVE_REDUCE_OP_BXOR,
        DAT_IB_COLLECTIVE_REDUCE_OP_MAXLOC,
        DAT_IB_COLLECTIVE_REDUCE_OP_MINLOC,
    }
}
