#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "compiler/layout/drawing.h"
#include "runtime/error.h"

using Catch::Matchers::ContainsSubstring;
using namespace kiln;
using kiln::layouts::_;

namespace {

std::string answer(const std::string& expression) {
  return detail::format_layout_value(detail::evaluate_layout(expression));
}

std::string picture(const std::string& expression) {
  return detail::draw_svg(detail::evaluate_layout(expression));
}

}  // namespace

TEST_CASE("a coordinate means the same at every level of nesting") {
  const Layout layout({2, {2, 2}}, {4, {2, 1}});
  CHECK(layout({1, {0, 1}}) == 5);
  CHECK(layout(1, 2) == 5);
  CHECK(layout(3) == 6);
  CHECK(layout.size() == 8);
  CHECK(layout.mode(1) == Layout({2, 2}, {2, 1}));
  CHECK(layout.leaves() == std::vector<Layout::Leaf>{{2, 4}, {2, 2}, {2, 1}});
  CHECK(Layout::row_major({2, {3, 4}}) == parse_layout("(2,(3,4)):(12,(4,1))"));
  CHECK(Layout({8}, {1}) != Layout(8, 1));
}

TEST_CASE("braces make a tiler by mode") {
  const Layout matrix = Layout::row_major({12, 10});
  CHECK(to_string(zipped_divide(matrix, {4, Layout(2, 5)})) == "((4,2),(3,5)):((10,5),(40,1))");
  CHECK(to_string(composition(matrix, {_, 3})) == "(12,3):(10,1)");
  CHECK(to_string(local_tile(matrix, {4, 5}, {2, _})) == "(4,5,2):(10,1,5) + 80");
  CHECK(to_string(slice(matrix, {_, 7})) == "(12):(10) + 7");
}

TEST_CASE("expressions give answers that can be checked by eye") {
  CHECK(answer("coalesce((3,(1,5),2):(2,(9,6),100))") == "(15,2):(2,100)");
  CHECK(answer("coalesce(((2,3),(5,1)):((1,2),(7,3)), (1,1))") == "(6,5):(1,7)");
  CHECK(answer("coalesce((4,6):(1,4))") == "24:1");
  CHECK(answer("filter((5,3,2):(1,0,5))") == "10:1");
  CHECK(answer("complement(3:5, 45)") == "(5,3):(1,15)");
  CHECK(answer("logical_divide(10:1, 4)") == "(4,3):(1,4)");
  CHECK(answer("flat_divide((6,10):(10,1), [3,5])") == "(3,5,2,2):(10,1,30,5)");
  CHECK(answer("tiled_product((2,3):(1,2), 5:1)") == "((2,3),5):((1,2),6)");
  CHECK(answer("blocked_product((2,2):(2,1), (3,5):(1,3))") == "((2,3),(2,5)):((2,4),(1,12))");
  CHECK(answer("raked_product((2,2):(2,1), (3,5):(1,3))") == "((3,2),(5,2)):((4,2),(12,1))");
  CHECK(answer("tile_to_shape((2,3):(3,1), (4,9), (1,0))") == "((2,2),(3,3)):((3,18),(1,6))");
  CHECK(answer("right_inverse((3,5):(5,1))") == "(5,3):(3,1)");
  CHECK(answer("local_partition((6,10):(10,1), (2,5):(5,1), 7)") == "(3,2):(20,5) + 12");
  CHECK(answer("eval(composition(swizzle(2,0,2), (4,4):(4,1)), (3,1))") == "14");
  CHECK(answer(" ( _4 , _2 ) : ( _2 , _1 ) ") == "(4,2):(2,1)");
}

TEST_CASE("run-time leaves keep their divisors, and strides their axes") {
  CHECK(answer("zipped_divide((?,?{div=8}):(?{div=8},1), [128,4])") ==
        "((128,4),(?,?{div=2})):((?{div=8},1),(?{div=1024},4))");
  CHECK(answer("composition((?{div=8},4):(3,100), 4:2)") == "4:6");
  CHECK(answer("eval(zipped_divide(make_identity_layout((8,6)), [2,3]), (1,5))") == "(3,3)");
  CHECK(answer("upcast(Sw<3,3,3> o 0 o (8,64):(64,1), 2)") == "Sw<3,2,3> o 0 o (8,32):(32,1)");
}

TEST_CASE("every kind of answer reads back as itself") {
  for (const std::string text :
       {"(4,_)", "():() + 3", "[2:1,_]", "Sw<2,1,-3>", "(?,2):(1@0,?{div=4}@1)",
        "Sw<3,3,3> o 8 o (8,8):(64,1) + 0", "(4,5):(10,1) + ?{div=5}"})
    CHECK(answer(text) == text);
}

TEST_CASE("bad expressions name their cause") {
  const auto refuses = [](const std::string& expression, const std::string& cause) {
    INFO(expression.substr(0, 80));
    CHECK_THROWS_WITH(answer(expression), ContainsSubstring(cause));
  };
  refuses("", "column 1");
  refuses("(2,3):(1,2", "expected ',' or ')' at column 11");
  refuses("(2,3):1", "do not nest alike");
  refuses("4:-1", "negative stride");
  refuses("0:1", "extent below 1");
  refuses("size(4:1, 2)", "takes 1 argument, not 2");
  refuses("size(4)", "must be a layout");
  refuses("eval(4:1, -1)", "negative");
  refuses("composition((3,4):(4,1), 4:2)", "composition((3,4):(4,1), 4:2): stride 2 and extent 3");
  refuses("composition((6,2):(1,7), (3,2):(2,3))", "add up past extent 6");
  refuses("complement(Sw<1,0,1> o 0 o 4:1)", "plain offsets");
  refuses("upcast((6,2):(1,8), 4)", "extent 6 ends within a wider element");
  refuses("?{div=0}:1", "positive divisor");
  refuses("complement((2,2):(1,1))", "overlap");
  refuses("left_inverse((2,2):(2,5))", "stride 2 does not divide stride 5");
  refuses("swizzle(3,4,2)", "overlap");
  refuses("swizzle(1,61,1)", "past bit 62");
  refuses("99999999999999999999:1", "fits in 64 bits");
  refuses("(4294967296,4294967296):(1,1)", "overflows");
  refuses("eval(2:4611686018427387904, 2)", "overflows");
  refuses(std::string(17, '(') + "1" + std::string(17, ')'), "more than 16 deep");
  refuses(std::string(60000, '['), "more than 64 deep");
  refuses(std::string(70000, ' '), "longer than");
  std::string wide = "(1";
  for (int i = 0; i < IntTuple::max_leaves; ++i) wide += ",1";
  refuses(wide + ")", "more than 256 integers");
}

TEST_CASE("pictures label every cell") {
  CHECK_THAT(picture("(2,3):(100,7)"), ContainsSubstring(">114</text>"));
  CHECK_THAT(picture("swizzle(2,3,2)"),
             ContainsSubstring("Sw&lt;2,3,2&gt;") && ContainsSubstring(">120</text>"));
  const std::string owners = picture("thread_values(((2,2),3):((0,1),2), (2,3))");
  CHECK_THAT(owners, ContainsSubstring(">T2+</text>") && ContainsSubstring(">V2</text>"));
  CHECK_THAT(owners, !ContainsSubstring(">T1"));
  CHECK_THROWS_WITH(picture("(1024,1024):(1,1024)"), ContainsSubstring("limit is 65536"));
  CHECK_THROWS_WITH(picture("size(4:1)"), ContainsSubstring("not a layout"));
}
