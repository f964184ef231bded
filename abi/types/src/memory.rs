//! Protection zones (PZ), local memory regions (LMR) and remote memory regions (RMR).

use super::*;

/// What `dat_pz_query` reports.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_PZ_PARAM {
    pub ia_handle: DAT_IA_HANDLE,
}

c_enum! {
    enum DAT_PZ_PARAM_MASK {
        DAT_PZ_FIELD_IA_HANDLE = 1,
        DAT_PZ_FIELD_ALL = 1,
    }
}

/// The key by which this process names a region.
pub type DAT_LMR_CONTEXT = DAT_UINT32;

/// The key by which a peer names a region.
pub type DAT_RMR_CONTEXT = DAT_UINT32;

/// A segment of local registered memory.
#[cfg(not(dat2))]
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_LMR_TRIPLET {
    pub lmr_context: DAT_LMR_CONTEXT,
    pub pad: DAT_UINT32,
    pub virtual_address: DAT_VADDR,
    pub segment_length: DAT_VLEN,
}

/// A segment of local registered memory.
#[cfg(dat2)]
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_LMR_TRIPLET {
    pub virtual_address: DAT_VADDR,
    pub segment_length: DAT_SEG_LENGTH,
    pub lmr_context: DAT_LMR_CONTEXT,
}

/// A segment of a peer's registered memory.
#[cfg(not(dat2))]
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_RMR_TRIPLET {
    pub rmr_context: DAT_RMR_CONTEXT,
    pub pad: DAT_UINT32,
    pub target_address: DAT_VADDR,
    pub segment_length: DAT_VLEN,
}

/// A segment of a peer's registered memory.
#[cfg(dat2)]
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_RMR_TRIPLET {
    pub virtual_address: DAT_VADDR,
    pub segment_length: DAT_SEG_LENGTH,
    pub rmr_context: DAT_RMR_CONTEXT,
}

c_enum! {
    /// Which member of `DAT_REGION_DESCRIPTION` applies.
    enum DAT_MEM_TYPE {
        DAT_MEM_TYPE_VIRTUAL,
        DAT_MEM_TYPE_LMR,
        DAT_MEM_TYPE_SHARED_VIRTUAL,
    }
}

c_enum! {
    /// The accesses that a region allows.
    enum DAT_MEM_PRIV_FLAGS {
        DAT_MEM_PRIV_NONE_FLAG = 0,
        DAT_MEM_PRIV_LOCAL_READ_FLAG = 1,
        DAT_MEM_PRIV_REMOTE_READ_FLAG = 2,
        DAT_MEM_PRIV_LOCAL_WRITE_FLAG = 0x10,
        DAT_MEM_PRIV_REMOTE_WRITE_FLAG = 0x20,
        DAT_MEM_PRIV_ALL_FLAG = 0x33,
        #[cfg(dat2)]
        DAT_MEM_PRIV_EXTENSION_BASE = 0x40,
    }
}

pub const DAT_MEM_PRIV_READ_FLAG: DAT_MEM_PRIV_FLAGS =
    DAT_MEM_PRIV_LOCAL_READ_FLAG | DAT_MEM_PRIV_REMOTE_READ_FLAG;
pub const DAT_MEM_PRIV_WRITE_FLAG: DAT_MEM_PRIV_FLAGS =
    DAT_MEM_PRIV_LOCAL_WRITE_FLAG | DAT_MEM_PRIV_REMOTE_WRITE_FLAG;

c_enum! {
    /// Whether a region is addressed by virtual address or by offset from zero.
    #[cfg(dat2)]
    enum DAT_VA_TYPE {
        DAT_VA_TYPE_VA,
        DAT_VA_TYPE_ZB,
    }
}

pub const DAT_LMR_COOKIE_SIZE: usize = 40;

/// Identifies memory that several processes register.
pub type DAT_LMR_COOKIE = *mut [c_char; DAT_LMR_COOKIE_SIZE];

#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_SHARED_MEMORY {
    pub virtual_address: DAT_PVOID,
    pub shared_memory_id: DAT_LMR_COOKIE,
}

/// The memory to register.
#[repr(C)]
#[derive(Clone, Copy)]
pub union DAT_REGION_DESCRIPTION {
    pub for_va: DAT_PVOID,
    pub for_lmr_handle: DAT_LMR_HANDLE,
    pub for_shared_memory: DAT_SHARED_MEMORY,
}

/// What `dat_lmr_query` reports.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_LMR_PARAM {
    pub ia_handle: DAT_IA_HANDLE,
    pub mem_type: DAT_MEM_TYPE,
    pub region_desc: DAT_REGION_DESCRIPTION,
    pub length: DAT_VLEN,
    pub pz_handle: DAT_PZ_HANDLE,
    pub mem_priv: DAT_MEM_PRIV_FLAGS,
    #[cfg(dat2)]
    pub va_type: DAT_VA_TYPE,
    pub lmr_context: DAT_LMR_CONTEXT,
    pub rmr_context: DAT_RMR_CONTEXT,
    pub registered_size: DAT_VLEN,
    pub registered_address: DAT_VADDR,
}

c_enum! {
    enum DAT_LMR_PARAM_MASK {
        DAT_LMR_FIELD_IA_HANDLE = 1,
        DAT_LMR_FIELD_MEM_TYPE = 2,
        DAT_LMR_FIELD_REGION_DESC = 4,
        DAT_LMR_FIELD_LENGTH = 8,
        DAT_LMR_FIELD_PZ_HANDLE = 0x10,
        DAT_LMR_FIELD_MEM_PRIV = 0x20,
        #[cfg(not(dat2))]
        DAT_LMR_FIELD_LMR_CONTEXT = 0x40,
        #[cfg(not(dat2))]
        DAT_LMR_FIELD_RMR_CONTEXT = 0x80,
        #[cfg(not(dat2))]
        DAT_LMR_FIELD_REGISTERED_SIZE = 0x100,
        #[cfg(not(dat2))]
        DAT_LMR_FIELD_REGISTERED_ADDRESS = 0x200,
        #[cfg(not(dat2))]
        DAT_LMR_FIELD_ALL = 0x3FF,
        #[cfg(dat2)]
        DAT_LMR_FIELD_VA_TYPE = 0x40,
        #[cfg(dat2)]
        DAT_LMR_FIELD_LMR_CONTEXT = 0x80,
        #[cfg(dat2)]
        DAT_LMR_FIELD_RMR_CONTEXT = 0x100,
        #[cfg(dat2)]
        DAT_LMR_FIELD_REGISTERED_SIZE = 0x200,
        #[cfg(dat2)]
        DAT_LMR_FIELD_REGISTERED_ADDRESS = 0x400,
        #[cfg(dat2)]
        DAT_LMR_FIELD_ALL = 0x7FF,
    }
}

c_enum! {
    /// Which endpoints may use a bound RMR.
    #[cfg(dat2)]
    enum DAT_RMR_SCOPE {
        DAT_RMR_SCOPE_EP,
        DAT_RMR_SCOPE_PZ,
        DAT_RMR_SCOPE_ANY,
    }
}

/// What `dat_rmr_query` reports.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_RMR_PARAM {
    pub ia_handle: DAT_IA_HANDLE,
    pub pz_handle: DAT_PZ_HANDLE,
    pub lmr_triplet: DAT_LMR_TRIPLET,
    pub mem_priv: DAT_MEM_PRIV_FLAGS,
    pub rmr_context: DAT_RMR_CONTEXT,
    #[cfg(dat2)]
    pub rmr_scope: DAT_RMR_SCOPE,
    #[cfg(dat2)]
    pub va_type: DAT_VA_TYPE,
}

c_enum! {
    enum DAT_RMR_PARAM_MASK {
        DAT_RMR_FIELD_IA_HANDLE = 1,
        DAT_RMR_FIELD_PZ_HANDLE = 2,
        DAT_RMR_FIELD_LMR_TRIPLET = 4,
        DAT_RMR_FIELD_MEM_PRIV = 8,
        DAT_RMR_FIELD_RMR_CONTEXT = 0x10,
        #[cfg(not(dat2))]
        DAT_RMR_FIELD_ALL = 0x1F,
        #[cfg(dat2)]
        DAT_RMR_FIELD_RMR_SCOPE = 0x20,
        #[cfg(dat2)]
        DAT_RMR_FIELD_VA_TYPE = 0x40,
        #[cfg(dat2)]
        DAT_RMR_FIELD_ALL = 0x7F,
    }
}
