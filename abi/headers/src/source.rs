//! Reduces abi/types to the plain Rust of one DAT version, since cbindgen expands no macros and
//! would turn each `cfg` into an `#if`.

use proc_macro2::{Delimiter, TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote};
use syn::punctuated::Punctuated;
use syn::visit_mut::{self, VisitMut};
use syn::{
    Attribute, Expr, ExprLit, FnArg, ForeignItem, ForeignItemFn, Item, Lit, Token, parse_quote,
};

use crate::Result;

/// Slots of the provider's table that no function of the same name leads to.
const SLOT_ONLY: &[&str] = &["ia_open", "ia_ha_related", "handle_extendedop"];

/// Marks a number that is to keep its hexadecimal spelling, which cbindgen would make decimal.
pub const VERBATIM: &str = "VERBATIM_";
/// The same, for a 64-bit mask.
pub const VERBATIM_64: &str = "VERBATIM64_";

pub struct Module {
    pub summary: String,
    items: Vec<Item>,
}

impl Module {
    pub fn type_names(&self) -> Vec<String> {
        let name = |item: &Item| match item {
            Item::Enum(item) => Some(item.ident.to_string()),
            Item::Struct(item) => Some(item.ident.to_string()),
            Item::Type(item) => Some(item.ident.to_string()),
            Item::Union(item) => Some(item.ident.to_string()),
            _ => None,
        };
        self.items.iter().filter_map(name).collect()
    }

    pub fn to_rust(&self) -> String {
        let items = &self.items;
        quote!(#(#items)*).to_string()
    }
}

/// Removes any `cfg(dat2)` or `cfg(not(dat2))`, and tells whether its owner is in this version.
fn select(attributes: &mut Vec<Attribute>, dat2: bool) -> bool {
    let (ours, other): (Attribute, Attribute) = match dat2 {
        true => (parse_quote!(#[cfg(dat2)]), parse_quote!(#[cfg(not(dat2))])),
        false => (parse_quote!(#[cfg(not(dat2))]), parse_quote!(#[cfg(dat2)])),
    };
    attributes.retain(|attribute| *attribute != ours);
    !attributes.contains(&other)
}

fn retain<T>(list: &mut Punctuated<T, Token![,]>, mut keep: impl FnMut(&mut T) -> bool) {
    *list = std::mem::take(list)
        .into_iter()
        .filter_map(|mut x| keep(&mut x).then_some(x))
        .collect();
}

struct Version {
    dat2: bool,
}

impl VisitMut for Version {
    fn visit_fields_named_mut(&mut self, fields: &mut syn::FieldsNamed) {
        retain(&mut fields.named, |field| {
            select(&mut field.attrs, self.dat2)
        });
    }

    fn visit_item_enum_mut(&mut self, item: &mut syn::ItemEnum) {
        retain(&mut item.variants, |variant| {
            select(&mut variant.attrs, self.dat2)
        });
        visit_mut::visit_item_enum_mut(self, item);
    }

    fn visit_item_foreign_mod_mut(&mut self, block: &mut syn::ItemForeignMod) {
        block.items.retain_mut(|item| match item {
            ForeignItem::Fn(function) => select(&mut function.attrs, self.dat2),
            _ => true,
        });
    }

    fn visit_item_const_mut(&mut self, item: &mut syn::ItemConst) {
        // The masks that fit in an int are enumerations; those declared as constants are 64-bit.
        if item.ty.to_token_stream().to_string().ends_with("_MASK") {
            spell(&mut item.expr, VERBATIM_64);
        }
        self.visit_expr_mut(&mut item.expr);
    }

    fn visit_expr_mut(&mut self, expression: &mut Expr) {
        if expression.to_token_stream().to_string().starts_with("0x") {
            spell(expression, VERBATIM);
        }
    }
}

fn spell(expression: &mut Expr, marker: &str) {
    if let Expr::Lit(ExprLit {
        lit: Lit::Int(number),
        ..
    }) = expression
    {
        let name = format_ident!("{marker}{}", number.to_string().replace('_', ""));
        *expression = parse_quote!(#name);
    }
}

pub fn module(text: &str, dat2: bool) -> Result<Module> {
    let summary = text
        .lines()
        .next()
        .unwrap_or_default()
        .trim_start_matches("//! ")
        .to_owned();
    let mut items = Vec::new();
    for mut item in syn::parse_file(text)?.items {
        if let Item::Macro(call) = &item {
            let mut declared: syn::ItemEnum = call.mac.parse_body()?;
            declared.attrs.push(parse_quote!(#[repr(C)]));
            declared.vis = parse_quote!(pub);
            item = Item::Enum(declared);
        }
        let attributes = match &mut item {
            Item::Const(item) => &mut item.attrs,
            Item::Enum(item) => &mut item.attrs,
            Item::ForeignMod(item) => &mut item.attrs,
            Item::Struct(item) => &mut item.attrs,
            Item::Type(item) => &mut item.attrs,
            Item::Union(item) => &mut item.attrs,
            _ => continue,
        };
        if select(attributes, dat2) {
            Version { dat2 }.visit_item_mut(&mut item);
            items.push(item);
        }
    }
    Ok(Module { summary, items })
}

/// Reads the list inside `with_provider_calls`.
pub fn calls(text: &str, dat2: bool) -> Result<Vec<ForeignItemFn>> {
    fn innermost_braces(tokens: TokenStream) -> TokenStream {
        let inner = tokens.clone().into_iter().find_map(|token| match token {
            TokenTree::Group(group) if group.delimiter() == Delimiter::Brace => {
                Some(group.stream())
            }
            _ => None,
        });
        inner.map_or(tokens, innermost_braces)
    }
    let list = innermost_braces(text.parse()?);
    let mut block: syn::ItemForeignMod = syn::parse2(quote!(extern "C" { #list }))?;
    Version { dat2 }.visit_item_foreign_mod_mut(&mut block);
    let function = |item| match item {
        ForeignItem::Fn(function) => Ok(function),
        _ => Err("the list of calls holds something other than a function".into()),
    };
    block.items.into_iter().map(function).collect()
}

pub fn prototypes(calls: &[ForeignItemFn]) -> Module {
    let exported = calls
        .iter()
        .filter(|call| !SLOT_ONLY.iter().any(|name| call.sig.ident == name));
    let functions = exported.map(|ForeignItemFn { attrs, sig, .. }| {
        let (name, inputs) = (format_ident!("dat_{}", sig.ident), &sig.inputs);
        quote!(#(#attrs)* pub fn #name(#inputs) -> DAT_RETURN;)
    });
    Module {
        summary: "The functions that act on a handle.".to_owned(),
        items: vec![parse_quote!(extern "C" { #(#functions)* })],
    }
}

pub fn provider_table(calls: &[ForeignItemFn]) -> Module {
    let mut items = Vec::new();
    let mut slots = Vec::new();
    for ForeignItemFn { sig, .. } in calls {
        let pointer = format_ident!("DAT_{}_FUNC", sig.ident.to_string().to_uppercase());
        let slot = format_ident!("{}_func", sig.ident);
        let types = parameters(sig).map(|parameter| &parameter.ty);
        items.push(parse_quote!(pub type #pointer = extern "C" fn(#(#types),*) -> DAT_RETURN;));
        slots.push(quote!(pub #slot: #pointer));
    }
    items.push(parse_quote! {
        /// A provider's functions for one adapter. The first word of every handle points here.
        #[repr(C)]
        pub struct DAT_PROVIDER { pub device_name: *const c_char, pub extension: DAT_PVOID, #(#slots),* }
    });
    Module {
        summary: "A provider's table, and macros that call through it.".to_owned(),
        items,
    }
}

/// One macro for each slot that takes a handle, `ia_close` aside: only the registry may call that.
pub fn dispatch_macros(calls: &[ForeignItemFn]) -> String {
    let mut text = String::new();
    for ForeignItemFn { sig, .. } in calls {
        let name = sig.ident.to_string();
        if name == "ia_open" || name == "ia_close" {
            continue;
        }
        let names: Vec<_> = parameters(sig)
            .map(|p| p.pat.to_token_stream().to_string())
            .collect();
        let (upper, first, all) = (name.to_uppercase(), &names[0], names.join(", "));
        text += &format!(
            "#define DAT_{upper}({all}) \\\n    DAT_HANDLE_TO_PROVIDER({first})->{name}_func({all})\n"
        );
    }
    text
}

fn parameters(signature: &syn::Signature) -> impl Iterator<Item = &syn::PatType> {
    signature.inputs.iter().filter_map(|input| match input {
        FnArg::Typed(parameter) => Some(parameter),
        FnArg::Receiver(_) => None,
    })
}
