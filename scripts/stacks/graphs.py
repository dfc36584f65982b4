import torch
from torch_geometric import transforms
from torch_geometric.datasets import FakeDataset
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GINConv, global_add_pool

steps = transforms.Compose([transforms.RandomJitter(0.01), transforms.AddRandomWalkPE(16), transforms.Distance()])
graphs = FakeDataset(640, 120, transform=steps)
graphs._data.pos = torch.rand(graphs._data.num_nodes, 3)
graphs.slices["pos"], graphs._data_list = graphs.slices["x"], None
layer = GINConv(torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.ReLU(), torch.nn.Linear(512, 4))).cuda()
optimizer = torch.optim.Adam(layer.parameters())
loader = DataLoader(graphs, 16, shuffle=True)
for _ in range(4):
    for batch in loader:
        batch = batch.cuda()
        optimizer.zero_grad()
        global_add_pool(layer(batch.x, batch.edge_index), batch.batch, batch.num_graphs).sum().backward()
        optimizer.step()
