//! Public, reserved and common service points (PSP, RSP, CSP) and connection requests (CR).

use super::*;

c_enum! {
    enum DAT_CONNECT_FLAGS {
        DAT_CONNECT_DEFAULT_FLAG = 0,
        DAT_CONNECT_MULTIPATH_FLAG = 1,
        #[cfg(dat2)]
        DAT_CONNECT_MULTIPATH_REQUIRED_FLAG = 2,
    }
}

#[cfg(dat2)]
pub const DAT_CONNECT_MULTIPATH_REQUESTED_FLAG: DAT_CONNECT_FLAGS = DAT_CONNECT_MULTIPATH_FLAG;

c_enum! {
    /// Who creates the endpoint for a request.
    enum DAT_PSP_FLAGS {
        DAT_PSP_CONSUMER_FLAG = 0,
        DAT_PSP_PROVIDER_FLAG = 1,
    }
}

/// What `dat_psp_query` reports.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_PSP_PARAM {
    pub ia_handle: DAT_IA_HANDLE,
    pub conn_qual: DAT_CONN_QUAL,
    pub evd_handle: DAT_EVD_HANDLE,
    pub psp_flags: DAT_PSP_FLAGS,
}

c_enum! {
    enum DAT_PSP_PARAM_MASK {
        DAT_PSP_FIELD_IA_HANDLE = 1,
        DAT_PSP_FIELD_CONN_QUAL = 2,
        DAT_PSP_FIELD_EVD_HANDLE = 4,
        DAT_PSP_FIELD_PSP_FLAGS = 8,
        DAT_PSP_FIELD_ALL = 0xF,
    }
}

/// What `dat_rsp_query` reports.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_RSP_PARAM {
    pub ia_handle: DAT_IA_HANDLE,
    pub conn_qual: DAT_CONN_QUAL,
    pub evd_handle: DAT_EVD_HANDLE,
    pub ep_handle: DAT_EP_HANDLE,
}

c_enum! {
    enum DAT_RSP_PARAM_MASK {
        DAT_RSP_FIELD_IA_HANDLE = 1,
        DAT_RSP_FIELD_CONN_QUAL = 2,
        DAT_RSP_FIELD_EVD_HANDLE = 4,
        DAT_RSP_FIELD_EP_HANDLE = 8,
        DAT_RSP_FIELD_ALL = 0xF,
    }
}

/// What `dat_csp_query` reports.
#[cfg(dat2)]
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_CSP_PARAM {
    pub ia_handle: DAT_IA_HANDLE,
    pub comm: *mut DAT_COMM,
    pub address_ptr: DAT_IA_ADDRESS_PTR,
    pub evd_handle: DAT_EVD_HANDLE,
}

c_enum! {
    #[cfg(dat2)]
    enum DAT_CSP_PARAM_MASK {
        DAT_CSP_FIELD_IA_HANDLE = 1,
        DAT_CSP_FIELD_COMM = 2,
        DAT_CSP_FIELD_IA_ADDRESS = 4,
        DAT_CSP_FIELD_EVD_HANDLE = 8,
        DAT_CSP_FIELD_ALL = 0xF,
    }
}

/// A service point of any kind.
#[repr(C)]
#[derive(Clone, Copy)]
pub union DAT_SP_HANDLE {
    pub rsp_handle: DAT_RSP_HANDLE,
    pub psp_handle: DAT_PSP_HANDLE,
    #[cfg(dat2)]
    pub csp_handle: DAT_CSP_HANDLE,
}

/// What `dat_cr_query` reports. The pointers last as long as the request.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_CR_PARAM {
    pub remote_ia_address_ptr: DAT_IA_ADDRESS_PTR,
    pub remote_port_qual: DAT_PORT_QUAL,
    pub private_data_size: DAT_COUNT,
    pub private_data: DAT_PVOID,
    pub local_ep_handle: DAT_EP_HANDLE,
}

c_enum! {
    enum DAT_CR_PARAM_MASK {
        DAT_CR_FIELD_REMOTE_IA_ADDRESS_PTR = 1,
        DAT_CR_FIELD_REMOTE_PORT_QUAL = 2,
        DAT_CR_FIELD_PRIVATE_DATA_SIZE = 4,
        DAT_CR_FIELD_PRIVATE_DATA = 8,
        DAT_CR_FIELD_LOCAL_EP_HANDLE = 0x10,
        DAT_CR_FIELD_ALL = 0x1F,
    }
}
