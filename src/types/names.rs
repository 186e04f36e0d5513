//! Parses and displays the names of enum values, which `strum` derives.

use strum::{VariantArray, VariantNames};

use super::error::{Result, error};

/// Finds the value with this name, in any case and with `-` for `_`. The error lists the choices.
pub(crate) fn parse<T: VariantArray + VariantNames + Copy>(text: &str) -> Result<T> {
    let (wanted, names) = (text.trim().replace('-', "_"), <T as VariantNames>::VARIANTS);
    let index = names.iter().position(|name| name.eq_ignore_ascii_case(&wanted));
    let value = index.map(|index| <T as VariantArray>::VARIANTS[index]);
    value.ok_or_else(|| error!(InvalidArgument, "expected one of {}", names.join(", ")))
}

/// Gives a public enum `ALL`, `name` and `FromStr`, so that its users need not depend on `strum`.
macro_rules! publish_names {
    ($type:ty) => {
        impl $type {
            /// Every value, in the order of declaration.
            pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;

            /// The name used in settings and messages.
            pub const fn name(self) -> &'static str {
                <Self as strum::VariantNames>::VARIANTS[self as usize]
            }
        }

        impl std::str::FromStr for $type {
            type Err = $crate::types::error::Error;

            fn from_str(text: &str) -> $crate::types::error::Result<Self> {
                $crate::types::names::parse(text)
            }
        }
    };
}
pub(crate) use publish_names;
