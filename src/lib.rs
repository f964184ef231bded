//! The core of the uDAPL provider.

pub mod conf;
