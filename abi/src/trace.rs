//! Shows a call's arguments and result, at the trace level.

use std::ffi::CStr;
use std::fmt::Write;

use crate::types::*;

pub trait Argument {
    fn shown(&self) -> String;
}

macro_rules! show {
    ($($type:ty: $value:ident => $shown:expr;)*) => {$(
        impl Argument for $type {
            fn shown(&self) -> String {
                let $value = self;
                $shown
            }
        }
    )*};
}

show! {
    i32: count => count.to_string();
    u32: bits => format!("{bits:#x}");
    u64: number => number.to_string();
    String: text => format!("{text:?}");
    // SAFETY: every member of the union is 64 plain bits.
    DAT_CONTEXT: context => format!("{:#x}", unsafe { context.as_64 });
    // SAFETY: every member of the union starts with a pointer.
    DAT_REGION_DESCRIPTION: region => unsafe { region.for_va }.shown();
    DAT_OS_WAIT_PROXY_AGENT: agent => format!("{{{:?}, {:?}}}", agent.instance_data, agent.proxy_agent_func);
}

impl<T> Argument for *const T {
    fn shown(&self) -> String {
        format!("{:p}", *self)
    }
}

impl<T> Argument for *mut T {
    fn shown(&self) -> String {
        self.cast_const().shown()
    }
}

#[cold]
pub fn call(function: &str, arguments: &[(&str, &dyn Argument)], status: DAT_RETURN) {
    let mut line = String::new();
    for (name, value) in arguments {
        let separator = if line.is_empty() { "" } else { ", " };
        let _ = write!(line, "{separator}{name}={}", value.shown());
    }
    let result = match status_names(status) {
        Some((kind, subtype)) => {
            format!("{} {}", kind.to_string_lossy(), subtype.to_string_lossy())
        }
        None => format!("{status:#x}"),
    };
    log::trace!("{function}({line}) = {}", result.trim_end());
}

/// Traces `$function(arguments) = $status`, and gives the status.
macro_rules! traced {
    ($function:expr, ($($argument:ident),*), $status:expr) => {{
        let status = $status;
        if udapl::logging::is_tracing() {
            $crate::trace::call($function, &[$((stringify!($argument), &$argument)),*], status);
        }
        status
    }};
}
pub(crate) use traced;

/// The names of a status's type and subtype; the second is empty where there is none.
pub fn status_names(status: DAT_RETURN) -> Option<(&'static CStr, &'static CStr)> {
    // In 1.2 the constant spills over the class bits.
    let kind = match status & DAT_TYPE_MASK {
        DAT_TYPE_MASK => DAT_NOT_IMPLEMENTED,
        kind => kind,
    };
    let subtype = match status & DAT_SUBTYPE_MASK {
        DAT_NO_SUBTYPE => c"",
        subtype => DAT_RETURN_SUBTYPE(subtype)?,
    };
    Some((DAT_RETURN_TYPE(kind)?, subtype))
}
