//! Macros that declare a vendor's C functions, handles and enums.

/// A C function as this crate declares it, for the test that compares it with the vendor's header.
#[cfg(test)]
pub(crate) struct Declaration {
    pub names: &'static [&'static str],
    pub parameters: &'static [&'static str],
    pub result: &'static str,
}

/// Declares a struct of function pointers, with `load`. A function has one name for each way that vendors spell it.
macro_rules! function_table {
    (
        $(#[$meta:meta])*
        struct $table:ident {
            $($field:ident: [$($name:literal),+] fn($($parameter:ty),*) -> $result:ty;)+
        }
        $(optional {
            $($extra:ident: [$($extra_name:literal),+] fn($($extra_parameter:ty),*) -> $extra_result:ty;)+
        })?
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy)]
        pub(crate) struct $table {
            $(pub $field: unsafe extern "C" fn($($parameter),*) -> $result,)+
            $($(pub $extra: Option<unsafe extern "C" fn($($extra_parameter),*) -> $extra_result>,)+)?
        }

        $(#[$meta])*
        impl $table {
            /// Fails with the name of a function that the library lacks.
            #[allow(clippy::missing_transmute_annotations, reason = "each field gives the type")]
            pub fn load(library: &$crate::platform::library::Library) -> std::result::Result<Self, String> {
                // SAFETY: each address is that of the named C function, whose type a test checks against its header.
                unsafe {
                    Ok(Self {
                        $($field: std::mem::transmute(library.require(&[$($name),+])?),)+
                        $($($extra: library.require(&[$($extra_name),+]).ok().map(|address| std::mem::transmute(address)),)+)?
                    })
                }
            }

            #[cfg(test)]
            pub const DECLARATIONS: &[$crate::platform::library::table::Declaration] = &[
                $($crate::platform::library::table::Declaration {
                    names: &[$($name),+],
                    parameters: &[$(stringify!($parameter)),*],
                    result: stringify!($result),
                },)+
                $($($crate::platform::library::table::Declaration {
                    names: &[$($extra_name),+],
                    parameters: &[$(stringify!($extra_parameter)),*],
                    result: stringify!($extra_result),
                },)+)?
            ];
        }
    };
}
pub(crate) use function_table;

/// Declares the opaque pointers that a C library hands out.
macro_rules! handles {
    ($($name:ident),+) => {$(
        #[derive(Clone, Copy, Debug, PartialEq)]
        #[repr(transparent)]
        pub(crate) struct $name(pub *mut std::ffi::c_void);

        // SAFETY: the pointer is never dereferenced here. Whatever owns a handle keeps to its library's rules about
        // threads.
        unsafe impl Send for $name {}
        // SAFETY: sharing a handle only lets other threads copy the pointer.
        unsafe impl Sync for $name {}

        impl Default for $name {
            fn default() -> Self {
                Self(std::ptr::null_mut())
            }
        }
    )+};
}
pub(crate) use handles;

/// Declares a C enum as an integer, since a newer library may return a value that a Rust enum does not have. Each
/// constant gives its C names.
macro_rules! codes {
    ($type:ident($repr:ty) { $($constant:ident = $value:expr, [$($name:literal),+];)+ }) => {
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[repr(transparent)]
        pub(crate) struct $type(pub $repr);

        impl $type {
            $(pub const $constant: Self = Self($value);)+

            #[cfg(test)]
            pub const VALUES: &[(&[&str], i64)] = &[$((&[$($name),+], Self::$constant.0 as i64)),+];
        }
    };
}
pub(crate) use codes;
