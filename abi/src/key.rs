//! What a registry knows an adapter by.

use udapl::conf::{Entry, Version};
use udapl::error::Result;

use crate::arguments::{adapter_name, name_array, null};
use crate::types::*;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Key {
    pub name: String,
    pub version: Version,
    pub thread_safe: bool,
}

impl Key {
    pub fn of(entry: &Entry) -> Self {
        Self {
            name: entry.name.clone(),
            version: entry.version,
            thread_safe: entry.thread_safe,
        }
    }

    pub unsafe fn from_info(info: *const DAT_PROVIDER_INFO, position: u8) -> Result<Self> {
        // SAFETY: it is null or valid, and no more than the name's array is read.
        unsafe {
            let info = info.as_ref().ok_or_else(|| null(position))?;
            Ok(Self {
                name: adapter_name(info.ia_name.as_ptr(), position)?,
                version: Version {
                    major: info.dapl_version_major,
                    minor: info.dapl_version_minor,
                },
                thread_safe: info.is_thread_safe != DAT_FALSE,
            })
        }
    }

    pub fn to_info(&self) -> DAT_PROVIDER_INFO {
        DAT_PROVIDER_INFO {
            ia_name: name_array(&self.name),
            dapl_version_major: self.version.major,
            dapl_version_minor: self.version.minor,
            is_thread_safe: self.thread_safe.into(),
        }
    }

    /// Whether an adapter with this key will do for a program that asks for `wanted`.
    pub fn satisfies(&self, wanted: &Self) -> bool {
        self.name == wanted.name
            && self.version == wanted.version
            && self.thread_safe >= wanted.thread_safe
    }
}
