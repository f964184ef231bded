//! The core of the uDAPL provider.
