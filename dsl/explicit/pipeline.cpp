#include "dsl/pipeline.h"

#include "compiler/analysis/storage.h"
#include "compiler/schedule/tile_order.h"
#include "dsl/core/host.h"
#include "dsl/mma.h"
#include "dsl/trace/view.h"

namespace kiln {

using namespace detail;

namespace {

Tensor ring_of(const Tensor& buffer, int stages) {
  auto like = !buffer.state().is_shared() || !buffer.state().is_box()
                  ? nullptr
                  : tracing().get(buffer.state().allocation).getDefiningOp<ir::AllocOp>();
  Shape shape = tile_shape(buffer, "pipeline");
  if (!like || like.getShape() != llvm::ArrayRef(shape))
    reject("pipeline: each buffer must come straight from `shared`");
  shape.insert(shape.begin(), stages);
  ir::StorageAttr storage = like.getStorageAttr();
  if (storage) {
    const ir::Storage one(like);
    ir::Digits digits(storage.getDigits());
    for (ir::Digit& digit : digits) ++digit.axis;
    digits.push_back(
        {stages, 0, ir::round_up(one.bytes(), one.alignment()) / size_of(buffer.dtype())});
    storage = ir::StorageAttr::get(like.getContext(), digits, one.swizzle());
  }
  return shared_tensor(shape, buffer.dtype(), like.getName(), storage);
}

Value new_pipeline(Trace& trace, int stages, ir::Sharing sharing) {
  return trace.wrap(
      trace.emit<ir::PipelineOp>(trace.builder.getType<ir::BarriersType>(), stages, sharing),
      boolean);
}

ir::AcquireOp acquire(const Value& pipeline, ir::Side side, Location where) {
  Trace& trace = Trace::in_launch(where, "a pipeline");
  return trace.emit<ir::AcquireOp>(trace.get(pipeline), side);
}

template <class Op>
void signal(const Value& pipeline, const Value& slot, ir::Signal by, Location where) {
  Trace& trace = Trace::in_launch(where, "a pipeline");
  if (by == ir::Signal::mma) require_feature(&Target::tensor_memory, "tensor memory");
  trace.emit<Op>(trace.get(pipeline), slot.defined() ? trace.get(slot) : nullptr, by);
}

}  // namespace

Stage::Stage(const Pipeline& pipeline, bool produces, Location where)
    : pipeline_(pipeline.ring_), buffers_(pipeline.buffers_), produces_(produces) {
  ir::AcquireOp op = acquire(pipeline_, produces ? ir::Side::producer : ir::Side::consumer, where);
  index_ = tracing().wrap(op.getSlot(), i32);
  parity_ = tracing().wrap(op.getParity(), i32);
}

Tensor Stage::operator[](int buffer) const {
  if (buffer < 0 || buffer >= std::ssize(buffers_))
    reject("the pipeline has {} buffers, and none of index {}", buffers_.size(), buffer);
  TensorState view = buffers_[buffer][index_].state();
  if (produces_) view.stage = Barrier(pipeline_, index_);
  return make_view(view);
}

void Stage::commit(Location where) const {
  if (!produces_) refuse_at(where, "commit is for a stage from `produce`");
  signal<ir::CommitOp>(pipeline_, index_, ir::Signal::warps, where);
}

void Stage::commit_after_products(Location where) const {
  if (!produces_) refuse_at(where, "commit is for a stage from `produce`");
  signal<ir::CommitOp>(pipeline_, index_, ir::Signal::mma, where);
}

void Stage::release(Location where) const {
  if (produces_) refuse_at(where, "release is for a stage from `consume`");
  signal<ir::ReleaseOp>(pipeline_, index_, ir::Signal::warps, where);
}

void Stage::release_after(const Operand& pending) const {
  after(pending, [&] { release(pending.where); });
}

void Stage::release_after_products(Location where) const {
  if (produces_) refuse_at(where, "release is for a stage from `consume`");
  signal<ir::ReleaseOp>(pipeline_, index_, ir::Signal::mma, where);
}

void Pipeline::wait_ahead(Location where) const {
  if (!options_.waits_ahead) refuse_at(where, "wait_ahead needs the option `waits_ahead`");
  acquire(ring_, ir::Side::consumer, where).setAhead(true);
}

void Pipeline::skip(const Operand& stages) const {
  Trace& trace = Trace::in_launch(stages.where, "a pipeline");
  if (constant_of(stages) == 0) return;
  const mlir::Value count = trace.get(cast(as_index(stages, "skip"), i32));
  trace.emit<ir::SkipOp>(trace.get(ring_), count);
}

Pipeline::Pipeline(int stages, const std::vector<Tensor>& buffers, PipelineOptions options,
                   Location where)
    : options_(options) {
  Trace& trace = Trace::in_launch(where, "a pipeline");
  if (trace.scopes.innermost() != ScopeKind::launch)
    reject("a pipeline belongs directly in its launch, before the roles that use it");
  if (stages < 1 || stages > 32) reject("a pipeline has 1 to 32 stages, not {}", stages);
  for (const Tensor& buffer : buffers) buffers_.push_back(ring_of(buffer, stages));
  ring_ =
      new_pipeline(trace, stages, options.in_turn ? ir::Sharing::alternating : ir::Sharing::all);
}

Turns::Turns(int copies, Location where) : copies_(copies) {
  Trace& trace = Trace::in_launch(where, "Turns");
  if (copies < 1 || copies > 32) reject("turns are for 1 to 32 copies, not {}", copies);
  if (copies > 1) ring_ = new_pipeline(trace, copies, ir::Sharing::ping_pong);
}

void Turns::take(Location where) const {
  if (copies_ == 1) return;
  acquire(ring_, ir::Side::consumer, where);
  if (current_role().copies != copies_)
    reject("these turns are for {} copies, and the role has {}", copies_, current_role().copies);
}

void Turns::pass(Location where) const {
  if (copies_ > 1) signal<ir::ReleaseOp>(ring_, {}, ir::Signal::warps, where);
}

void independent_trips(Location where) {
  Trace& trace = Trace::in_launch(where, "independent_trips");
  if (trace.scopes.innermost() != ScopeKind::range)
    reject("independent_trips belongs directly in a `range`");
  trace.builder.getBlock()->getParentOp()->setAttr(ir::independent_attribute,
                                                   trace.builder.getUnitAttr());
}

TileIndex banded_tile(const Operand& index, const Operand& rows, const Operand& columns, int band) {
  if (band < 1) refuse_at(index.where, "a band has at least one row");
  const auto tile = detail::find_in_bands<Value>(index, rows, columns, band);
  return {tile.row, tile.column_back_and_forth(columns)};
}

Values detail::my_tile_numbers(const Operand& rows, const Operand& columns) {
  const Value first = block(0, rows.where) / cluster_size(),
              clusters = block_count() / cluster_size();
  const Value count = cdiv(rows, cluster_size()) * columns;
  ir::RoleOp role = tracing().scopes.role();
  if (!role || role.getCopies() == 1) return {first, count, clusters};
  return {first + role_copy() * clusters, count, clusters * role.getCopies()};
}

TileIndex detail::my_tile(const Value& number, const Operand& rows, const Operand& columns,
                          int band) {
  independent_trips(rows.where);
  const int blocks = cluster_size();
  const TileIndex tile =
      banded_tile({number, rows.where}, cdiv(rows, blocks), columns, std::max(1, band / blocks));
  return {tile.row * blocks + cluster_rank(), tile.column};
}

}  // namespace kiln
