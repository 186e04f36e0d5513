//! Enums whose values users read and type by name.

/// Declares an enum with `ALL`, `name`, `Display` and a `FromStr` that lists the choices when it fails.
macro_rules! named_enum {
    ($(#[$meta:meta])* $vis:vis enum $type:ident { $($(#[$doc:meta])* $variant:ident = $name:literal,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        $vis enum $type {
            $($(#[$doc])* $variant,)+
        }

        impl $type {
            /// Every value, in the order of declaration.
            $vis const ALL: &[Self] = &[$(Self::$variant),+];

            /// The name used in settings and messages.
            $vis const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }

        impl std::str::FromStr for $type {
            type Err = $crate::error::Error;

            fn from_str(text: &str) -> $crate::error::Result<Self> {
                let wanted = text.trim().replace('-', "_");
                let found = Self::ALL.iter().find(|value| value.name().eq_ignore_ascii_case(&wanted));
                found.copied().ok_or_else(|| {
                    $crate::error::error!(InvalidArgument, "expected one of {}", [$($name),+].join(", "))
                })
            }
        }
    };
}
pub(crate) use named_enum;
