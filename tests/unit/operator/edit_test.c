#include "common/edit.h"

#include <criterion/criterion.h>

#include "support.h"

static void expect_patch(const char *before, const char *after, const char *patch) {
    expect_json(kept(rk_patch_between(json("%s", before), json("%s", after))), json("%s", patch));
}

Test(patch, is_empty_between_equals) {
    expect_patch("{'a':[1,{'b':null}],'c':'d'}", "{'c':'d','a':[1,{'b':null}]}", "[]");
}

Test(patch, escapes_keys_and_minds_their_case) {
    expect_patch("{'m':{'k':1}}", "{'m':{'K':1,'a/b~c':2}}",
                 "[{'op':'remove','path':'/m/k'},{'op':'add','path':'/m/K','value':1},"
                 "{'op':'add','path':'/m/a~1b~0c','value':2}]");
}

Test(patch, grows_and_shrinks_arrays) {
    expect_patch("[1]", "[1,2,3]",
                 "[{'op':'add','path':'/1','value':2},{'op':'add','path':'/2','value':3}]");
    expect_patch("[1,2,3]", "[0]",
                 "[{'op':'replace','path':'/0','value':0},{'op':'remove','path':'/1'},"
                 "{'op':'remove','path':'/1'}]");
}

Test(patch, replaces_a_value_of_another_type) {
    expect_patch("{'a':null}", "{'a':{'b':1}}", "[{'op':'replace','path':'/a','value':{'b':1}}]");
}
