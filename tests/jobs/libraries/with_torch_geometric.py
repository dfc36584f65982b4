import torch
from tally import Tally
from torch_geometric import transforms
from torch_geometric.data import Data, Dataset
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GINConv


class Graphs(Dataset):
    def len(self):
        return 320

    def get(self, index):
        return Data(number=index, **torch.load("graph.pt"))


steps = transforms.Compose([transforms.AddRandomWalkPE(16), transforms.RandomJitter(0.01), transforms.Distance()])
model = GINConv(torch.nn.Linear(3, 64)).cuda()
optimizer, tally = torch.optim.SGD(model.parameters(), 0.01), Tally()
loader = DataLoader(Graphs(transform=steps), 8, shuffle=True)
for epoch in range(4):
    for batch in loader:
        tally.add(epoch, batch.number, batch.pos.chunk(batch.num_graphs))
        batch = batch.cuda()
        optimizer.zero_grad()
        model(batch.pos, batch.edge_index).mean().backward()
        optimizer.step()
tally.print()
