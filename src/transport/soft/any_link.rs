//! A link of any kind. Shared memory is quick enough for an indirect call to cost it a tenth of a
//! message's time, so the data path names its type. No other link need be added here.

use std::any::Any;
use std::ops::{Deref, DerefMut};

use super::link::Link;
use super::shm;

pub enum AnyLink {
    Shm(Box<shm::Connection>),
    Other(Box<dyn Link>),
}

/// Evaluates `$call` with `$it` bound to the link, which may then be inlined.
macro_rules! on_link {
    ($link:expr, |$it:ident| $call:expr) => {
        match $link {
            AnyLink::Shm($it) => $call,
            AnyLink::Other($it) => {
                $crate::os::seldom();
                $call
            }
        }
    };
}
pub(super) use on_link;

impl From<Box<dyn Link>> for AnyLink {
    fn from(link: Box<dyn Link>) -> Self {
        if !(&*link as &dyn Any).is::<shm::Connection>() {
            return Self::Other(link);
        }
        let link: Box<dyn Any> = link;
        Self::Shm(link.downcast().expect("its type has been checked"))
    }
}

impl From<AnyLink> for Box<dyn Link> {
    fn from(link: AnyLink) -> Self {
        on_link!(link, |it| it)
    }
}

impl Deref for AnyLink {
    type Target = dyn Link;

    fn deref(&self) -> &dyn Link {
        on_link!(self, |it| &**it)
    }
}

impl DerefMut for AnyLink {
    fn deref_mut(&mut self) -> &mut dyn Link {
        on_link!(self, |it| &mut **it)
    }
}
