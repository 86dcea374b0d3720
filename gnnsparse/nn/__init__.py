"""Graph layers with PyG's arguments and state_dict keys."""

from gnnsparse.nn.appnp import APPNP
from gnnsparse.nn.block_forward import handles_blocks
from gnnsparse.nn.gat_conv import GATConv
from gnnsparse.nn.gatv2_conv import GATv2Conv
from gnnsparse.nn.gcn_conv import GCNConv
from gnnsparse.nn.gcn_norm import gcn_norm
from gnnsparse.nn.gin_conv import GINConv
from gnnsparse.nn.graph import get_target_rows
from gnnsparse.nn.message_passing import MessagePassing
from gnnsparse.nn.pool import global_add_pool, global_max_pool, global_mean_pool
from gnnsparse.nn.sage_conv import SAGEConv
from gnnsparse.ops.dropout import relu_dropout

__all__ = [
    "APPNP",
    "GATConv",
    "GATv2Conv",
    "GCNConv",
    "GINConv",
    "MessagePassing",
    "SAGEConv",
    "gcn_norm",
    "get_target_rows",
    "global_add_pool",
    "global_max_pool",
    "global_mean_pool",
    "handles_blocks",
    "relu_dropout",
]
