/* The exports of libdapl.so and libdapl2.so, in C because Rust cannot see its caller's address. */

/* In abi/src/plugin.rs. */
void udapl_plugin_init(const void *info, const char *ia_params, const void *caller);
void udapl_plugin_fini(const void *info);

void dat_provider_init(const void *info, const char *ia_params)
{
    udapl_plugin_init(info, ia_params, __builtin_return_address(0));
}

void dat_provider_fini(const void *info)
{
    udapl_plugin_fini(info);
}
