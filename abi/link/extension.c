/* The variadic ends of dat_extension_op, which stable Rust cannot write. */

#include <dat2/udat.h>

/* In abi/src/registry/extension.rs. */
DAT_RETURN udapl_extension_op(DAT_HANDLE handle, DAT_EXTENDED_OP op, va_list arguments);

DAT_RETURN dat_extension_op(DAT_HANDLE handle, DAT_EXTENDED_OP op, ...)
{
    DAT_RETURN status;
    va_list arguments;

    va_start(arguments, op);
    /* A provider gets the name of the adapter to open in place of a handle. */
    if (op > 0 && (op & DAT_OPEN_EXTENSION_BASE))
        handle = va_arg(arguments, char *);
    status = udapl_extension_op(handle, op, arguments);
    va_end(arguments);
    return status;
}

/* Reads one argument for each letter: an int, a pointer, a cookie, or 64 unsigned bits. */
void udapl_unpack(va_list original, const char *letters, size_t count, uint64_t *values)
{
    va_list arguments;

    va_copy(arguments, original);
    for (size_t i = 0; i < count; i++) {
        switch (letters[i]) {
        case 'i':
            values[i] = (uint32_t)va_arg(arguments, int);
            break;
        case 'p':
            values[i] = (uintptr_t)va_arg(arguments, void *);
            break;
        case 'c':
            values[i] = va_arg(arguments, DAT_DTO_COOKIE).as_64;
            break;
        default:
            values[i] = va_arg(arguments, DAT_UINT64);
        }
    }
    va_end(arguments);
}
